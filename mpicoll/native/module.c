/* The extension module, and the kernels that Python calls by themselves. */
#include "engine.h"

PyTypeObject *array_type, *plan_type;

static PyObject *kernel_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    int count = 0;
    while (supported_kernels(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (int index = 0; names && index < count; index++)
        PyTuple_SetItem(names, index, PyUnicode_FromString(supported_kernels(index)->name));
    return names;
}

static PyObject *use_kernels(PyObject *Py_UNUSED(module), PyObject *index) {
    const Kernels *chosen = supported_kernels((int)PyLong_AsLong(index));
    if (!chosen) return PyErr_Format(PyExc_ValueError, "no kernel set %R", index);
    kernels = chosen;
    Py_RETURN_NONE;
}

static PyObject *inspect_array(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Array *array;
    if (!PyArg_ParseTuple(arguments, "O!", array_type, &array)) return NULL;
    return Py_BuildValue("KiKi", (unsigned long long)(uintptr_t)array->data, array->ndim,
                         (unsigned long long)(uintptr_t)array->dtype, array->flags);
}

/* The wrappers in native/__init__.py see to it that these arrays are flat and of the right types. */
static PyObject *adamw(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Array *weights, *gradients, *mean, *square;
    AdamStep step;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!(fffffffff)", array_type, &weights, array_type, &gradients, array_type,
                          &mean, array_type, &square, &step.gradient_scale, &step.decay, &step.beta1, &step.rest1,
                          &step.beta2, &step.rest2, &step.step_size, &step.correction2, &step.epsilon))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernels->adamw((float *)weights->data, (const float *)gradients->data, (float *)mean->data, (float *)square->data,
                   (size_t)weights->shape[0], step);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *sum_squares(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Array *values, *sums;
    Py_ssize_t block;
    if (!PyArg_ParseTuple(arguments, "O!nO!", array_type, &values, &block, array_type, &sums)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t index = 0; index < sums->shape[0]; index++)
        ((double *)sums->data)[index] =
            kernels->sum_squares((const float *)values->data + index * block,
                                 piece_bytes((size_t)values->shape[0], (size_t)index, (size_t)block));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"kernel_sets", kernel_sets, METH_NOARGS, NULL},
    {"use_kernels", use_kernels, METH_O, NULL},
    {"inspect_array", inspect_array, METH_VARARGS, NULL},
    {"adamw", adamw, METH_VARARGS, NULL},
    {"sum_squares", sum_squares, METH_VARARGS, NULL},
    {"know_tensors", know_tensors, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mpicoll.native._core", .m_size = -1,
                                        .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **kept) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (kept) *kept = type;
    return type && !PyModule_AddType(module, type);
}

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *numpy = PyImport_ImportModule("numpy"), *module = numpy ? PyModule_Create(&definition) : NULL;
    bool ready = module && (array_type = (PyTypeObject *)PyObject_GetAttrString(numpy, "ndarray")) &&
                 !prepare_shortcuts(numpy) && !prepare_operands(numpy) && add_type(module, &plan_spec, &plan_type) &&
                 add_type(module, &engine_spec, NULL) && add_type(module, &shortcut_spec, NULL) &&
                 !PyModule_AddFunctions(module, recorder_functions) &&
                 !PyModule_AddFunctions(module, alarm_functions) &&
                 !PyModule_AddIntConstant(module, "DESK_HEADER", DESK_HEADER) && !PyModule_AddIntMacro(module, SLOTS) &&
                 !PyModule_AddIntMacro(module, RIDING_BYTES) && !PyModule_AddIntMacro(module, MAX_LOCAL_RANKS);
    Py_XDECREF(numpy);
    if (!ready) Py_CLEAR(module);
    kernels = supported_kernels(0);
    return module;
}
