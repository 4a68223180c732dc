/* Plan(spans, steps, notice, **fields): the description of one call. */
#include "engine.h"

static PyObject *plan_new(PyTypeObject *type, PyObject *arguments, PyObject *fields) {
    PyObject *spans, *steps, *notice;
    if (!PyArg_ParseTuple(arguments, "SSS", &spans, &steps, &notice)) return NULL;
    Plan *plan = (Plan *)PyType_GenericAlloc(type, 0);
    if (!plan) return NULL;
    plan->tables = Py_NewRef(arguments);
    plan->spans = (const Span *)PyBytes_AsString(spans);
    plan->steps = (const Step *)PyBytes_AsString(steps);
    plan->step_count = (size_t)PyBytes_Size(steps) / sizeof(Step);
    plan->notice = PyBytes_AsString(notice);
    plan->notice_bytes = (size_t)PyBytes_Size(notice);

    Py_ssize_t unknown = fields ? PyDict_Size(fields) : 0;
    PyObject *value;
#define X(name)                                                    \
    if (fields && (value = PyDict_GetItemString(fields, #name))) { \
        plan->name = PyLong_AsLongLong(value);                     \
        unknown--;                                                 \
    }
    PLAN_FIELDS(X)
#undef X
    if (!PyErr_Occurred() &&
        (unknown || (uint64_t)plan->type >= TYPES || (uint64_t)plan->op >= OPS || !kernels->fold[plan->type][plan->op]))
        PyErr_SetString(PyExc_ValueError, "a plan has an unknown field, type or op");
    if (!PyErr_Occurred()) return (PyObject *)plan;
    Py_DECREF(plan);
    return NULL;
}

static void plan_free(Plan *plan) {
    PyTypeObject *type = Py_TYPE((PyObject *)plan);
    Py_XDECREF(plan->tables);
    PyObject_Free(plan);
    Py_DECREF(type);
}

PyType_Spec plan_spec = {
    "mpicoll.native._core.Plan",
    sizeof(Plan),
    0,
    Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, plan_new}, {Py_tp_dealloc, plan_free}, {0, NULL}},
};
