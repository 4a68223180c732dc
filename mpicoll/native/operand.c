/* What the shortcut sees of an argument: a packed NumPy array or host tensor, or a scalar. */
#include "engine.h"

/* DLPack 1's tensor, and the table of functions through which a library fills one in with no allocation. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*export_borrowed)(void *object, Tensor *tensor);
} TensorExchange;

enum { HOST = 1, COMPLEX = 5 };

/* No sum over fewer than 2^23 ranks takes such an integer out of int64. */
#define SMALL_INTEGER (1LL << 40)

static struct {
    PyObject *type, *parameter_type, *is_neg, *storage_offset;
    const TensorExchange *exchange;
} torch;
static PyObject *numpy_array, *numpy_scalar_type;

int prepare_operands(PyObject *numpy) {
    numpy_array = PyObject_GetAttrString(numpy, "array");
    numpy_scalar_type = numpy_array ? PyObject_GetAttrString(numpy, "generic") : NULL;
    return numpy_scalar_type ? 0 : -1;
}

/* know_tensors(Tensor, Parameter, Tensor.is_neg, Tensor.storage_offset, the capsule of the exchange table) */
PyObject *know_tensors(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *parameter_type, *is_neg, *storage_offset, *capsule;
    if (!PyArg_ParseTuple(arguments, "OOOOO", &type, &parameter_type, &is_neg, &storage_offset, &capsule)) return NULL;
    const TensorExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!exchange) return NULL;
    if (exchange->major != 1 || !exchange->export_borrowed) Py_RETURN_NONE;
    Py_INCREF(arguments);
    torch.type = type;
    torch.parameter_type = parameter_type;
    torch.is_neg = is_neg;
    torch.storage_offset = storage_offset;
    torch.exchange = exchange;
    Py_RETURN_NONE;
}

/* A tensor whose storage has been freed points at its own offset from zero. No offset reaches 32 TiB. */
static bool has_memory(PyObject *object, uintptr_t address, size_t width) {
    if (address >> 45) return true;
    PyObject *offset = PyObject_CallFunctionObjArgs(torch.storage_offset, object, NULL);
    bool has = offset && address > PyLong_AsSize_t(offset) * width;
    Py_XDECREF(offset);
    return has;
}

static bool see_tensor(PyObject *object, Form *form, Operand *operand) {
    Tensor tensor;
    if (torch.exchange->export_borrowed(object, &tensor)) return false;
    const uintptr_t address = (uintptr_t)tensor.data + tensor.byte_offset, width = tensor.bits / 8;
    /* DLPack says nothing of a lazy conjugation or negation. */
    if (tensor.device_type != HOST || tensor.code == COMPLEX || tensor.ndim > MAX_DIMENSIONS || !width ||
        address % width || !has_memory(object, address, width))
        return false;
    int64_t packed_stride = 1;
    for (int axis = tensor.ndim - 1; axis >= 0; axis--) {
        if (tensor.strides && tensor.shape[axis] != 1 && tensor.strides[axis] != packed_stride) return false;
        packed_stride *= form->shape[axis] = tensor.shape[axis];
    }
    form->ndim = tensor.ndim;
    form->dtype = (uintptr_t)tensor.lanes << 16 | (uintptr_t)tensor.bits << 8 | tensor.code;
    *operand = (Operand){(char *)address, true, NULL};
    PyObject *negated = PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL);
    Py_XDECREF(negated);
    return negated == Py_False;
}

static bool is_plain_scalar(PyObject *object) {
    if (!PyLong_Check(object))
        return PyFloat_CheckExact(object) || PyObject_TypeCheck(object, (PyTypeObject *)numpy_scalar_type);
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return (PyLong_CheckExact(object) || PyBool_Check(object)) && !overflow && -SMALL_INTEGER < value &&
           value < SMALL_INTEGER;
}

bool see_other(PyObject *object, Form *form, Operand *operand) {
    bool seen = false;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == torch.type || type == torch.parameter_type)
        seen = see_tensor(object, form, operand);
    else if (is_plain_scalar(object) && (operand->copy = PyObject_CallFunctionObjArgs(numpy_array, object, NULL)))
        seen = see_array(operand->copy, form, operand);
    if (!seen) PyErr_Clear(); /* Python meets the same fault, and tells the other ranks */
    return seen;
}
