/* The Engine type: one communicator's shared memory, MPI handles and queue. */
#include "engine.h"

#include <structmember.h>

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"memory", "local_rank", "ranks", "slot_bytes", "cache_bytes", "crowded",
                            "mpi",    "pattern",    "group", "on_stall",   "on_failure",  NULL};
    PyObject *memory, *ranks, *pattern, *on_stall, *on_failure;
    int local_rank, crowded;
    unsigned group;
    Py_ssize_t slot_bytes, cache_bytes;
    unsigned long long mpi[5];
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OiSnnp(KKKKK)SIOO", names, &memory, &local_rank, &ranks,
                                     &slot_bytes, &cache_bytes, &crowded, &mpi[0], &mpi[1], &mpi[2], &mpi[3], &mpi[4],
                                     &pattern, &group, &on_stall, &on_failure))
        return NULL;
    Engine *engine = (Engine *)PyType_GenericAlloc(type, 0);
    if (!engine) return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->changed, &monotonic);
    pthread_mutex_init(&engine->lock, NULL);
    if (!(engine->tables = PyTuple_Pack(2, ranks, pattern)) ||
        PyObject_GetBuffer(memory, &engine->memory, PyBUF_WRITABLE)) {
        Py_DECREF(engine);
        return NULL;
    }
    engine->node = (Node){.rank = local_rank,
                          .size = (int)(PyBytes_Size(ranks) / (Py_ssize_t)sizeof(int)),
                          .ranks = (const int *)PyBytes_AsString(ranks),
                          .memory = engine->memory.buf,
                          .desk_stride = DESK_HEADER + SLOTS * (size_t)slot_bytes,
                          .slot_bytes = (size_t)slot_bytes,
                          .cache_bytes = (size_t)cache_bytes};
    engine->link.mpi = (Mpi){(void *)mpi[0], (void *)mpi[1], (void *)mpi[2], (Handle)mpi[3], (Handle)mpi[4]};
    engine->link.pattern = (const Exchange *)PyBytes_AsString(pattern);
    engine->link.pattern_length = (size_t)PyBytes_Size(pattern) / sizeof(Exchange);
    engine->node.crowded = crowded;
    engine->group = group;
    engine->on_stall = Py_NewRef(on_stall);
    engine->on_failure = Py_NewRef(on_failure);
    return (PyObject *)engine;
}

static PyObject *engine_stop(Engine *engine, PyObject *Py_UNUSED(unused)) {
    pthread_mutex_lock(&engine->lock);
    engine->stopped = true;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    Py_RETURN_NONE;
}

static PyObject *engine_close(Engine *engine, PyObject *Py_UNUSED(unused)) {
    engine->stopped = true;
    forget_memos(engine);
    if (engine->memory.obj) PyBuffer_Release(&engine->memory);
    Py_CLEAR(engine->on_stall);
    Py_CLEAR(engine->on_failure);
    Py_RETURN_NONE;
}

static void engine_free(Engine *engine) {
    PyTypeObject *type = Py_TYPE((PyObject *)engine);
    Py_DECREF(engine_close(engine, NULL));
    Py_XDECREF(engine->tables);
    free(engine->node.segments);
    free(engine->link.scratch);
    free(engine->link.requests);
    PyObject_Free(engine);
    Py_DECREF(type);
}

static PyObject *engine_run(Engine *engine, PyObject *const *arguments, Py_ssize_t count) {
    bool valid = count == 5 && Py_TYPE(arguments[0]) == plan_type && engine->memory.obj;
    for (int index = 1; valid && index < 3; index++)
        valid = arguments[index] == Py_None || PyObject_TypeCheck(arguments[index], array_type);
    if (!valid) return PyErr_Format(PyExc_TypeError, "run(plan, source, target, recording, site) on an open engine");
    if (engine->disagreed) {
        engine->disagreed = false;
        Py_RETURN_FALSE;
    }
    Call call = {.engine = engine,
                 .plan = (Plan *)arguments[0],
                 .source = data_of(arguments[1]),
                 .target = data_of(arguments[2]),
                 .owners = {arguments[1], arguments[2]},
                 .recording = (int)PyLong_AsLong(arguments[3]),
                 .site = (int)PyLong_AsLong(arguments[4])};
    call.asynchronous = call.site >= 0;
    Outcome outcome = perform_call(&call);
    hold_gil(&call);
    if (outcome != FAILED) return PyBool_FromLong(outcome == DONE);
    report_failure(&call);
    return NULL;
}

static PyObject *engine_set_segments(Engine *engine, PyObject *table) {
    Py_ssize_t bytes = PyBytes_Size(table);
    if (bytes < 0) return NULL;
    Segment *segments = realloc(engine->node.segments, (size_t)bytes + 1);
    if (!segments) return PyErr_NoMemory();
    engine->node.segments = memcpy(segments, PyBytes_AsString(table), (size_t)bytes);
    engine->node.segment_count = (int)((size_t)bytes / sizeof(Segment));
    Py_RETURN_NONE;
}

static PyObject *engine_retire_segment(Engine *engine, PyObject *id) {
    int64_t retired = PyLong_AsLongLong(id);
    /* Any thread's garbage collector gets here, so the entry is only emptied, and never moved. */
    for (int index = 0; index < engine->node.segment_count; index++)
        if (engine->node.segments[index].id == retired) engine->node.segments[index].stride = 0;
    Py_RETURN_NONE;
}

static PyObject *engine_totals(Engine *engine, PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("KKK", engine->totals.calls, engine->totals.bytes, engine->totals.nanoseconds);
}

static PyObject *engine_completed(Engine *engine, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLongLong(atomic_load(&engine->completed));
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))engine_run, METH_FASTCALL, NULL},
    {"learn", (PyCFunction)engine_learn, METH_VARARGS, NULL},
    {"claim", (PyCFunction)engine_claim, METH_NOARGS, NULL},
    {"release", (PyCFunction)engine_release, METH_NOARGS, NULL},
    {"submit", (PyCFunction)engine_submit, METH_VARARGS, NULL},
    {"work", (PyCFunction)engine_work, METH_VARARGS, NULL},
    {"completed", (PyCFunction)engine_completed, METH_NOARGS, NULL},
    {"set_segments", (PyCFunction)engine_set_segments, METH_O, NULL},
    {"retire_segment", (PyCFunction)engine_retire_segment, METH_O, NULL},
    {"totals", (PyCFunction)engine_totals, METH_NOARGS, NULL},
    {"stop", (PyCFunction)engine_stop, METH_NOARGS, NULL},
    {"close", (PyCFunction)engine_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"linked", T_BOOL, offsetof(Engine, linked), 0, NULL},
    {"stopped", T_BOOL, offsetof(Engine, stopped), 0, NULL},
    {"disagreed", T_BOOL, offsetof(Engine, disagreed), 0, NULL},
    {"sequence", T_UINT, offsetof(Engine, sequence), READONLY, NULL},
    {"last_record", T_ULONGLONG, offsetof(Engine, last_record), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyType_Spec engine_spec = {
    "mpicoll.native._core.Engine",
    sizeof(Engine),
    0,
    Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, engine_new},
                    {Py_tp_dealloc, engine_free},
                    {Py_tp_methods, methods},
                    {Py_tp_members, members},
                    {0, NULL}},
};
