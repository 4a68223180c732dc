/* Keeps a communicator's calls in the order issued. Queued calls run on whichever thread is free
 * for them: the communicator's worker, or a caller that waits. A prepared call needs no GIL. */
#include "engine.h"

/* Python keeps the objects alive until the task is complete. `in_python` runs the call when there
 * is no plan, and takes over when the ranks disagree or the communicator breaks. */
struct Task {
    Task *next;
    PyObject *plan, *source, *target, *in_python;
    int site;
};

/* A blocking call skips the queue when nothing else is under way. */
bool claim_engine(Engine *engine) {
    if (atomic_load_explicit(&engine->unfinished, memory_order_acquire)) return false;
    atomic_store_explicit(&engine->unfinished, 1, memory_order_relaxed);
    atomic_store_explicit(&engine->running, true, memory_order_relaxed);
    return true;
}

void release_engine(Engine *engine) {
    if (atomic_load_explicit(&engine->unfinished, memory_order_relaxed) == 1) {
        atomic_store_explicit(&engine->running, false, memory_order_relaxed);
        atomic_store_explicit(&engine->unfinished, 0, memory_order_relaxed);
        return;
    }
    pthread_mutex_lock(&engine->lock);
    engine->running = false;
    engine->unfinished--;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

PyObject *engine_claim(Engine *engine, PyObject *Py_UNUSED(unused)) { return PyBool_FromLong(claim_engine(engine)); }

PyObject *engine_release(Engine *engine, PyObject *Py_UNUSED(unused)) {
    release_engine(engine);
    Py_RETURN_NONE;
}

PyObject *engine_submit(Engine *engine, PyObject *arguments) {
    Task parsed = {0}, *task;
    if (!PyArg_ParseTuple(arguments, "OOOOi", &parsed.plan, &parsed.source, &parsed.target, &parsed.in_python,
                          &parsed.site))
        return NULL;
    if (!(task = malloc(sizeof *task))) return PyErr_NoMemory();
    *task = parsed;
    pthread_mutex_lock(&engine->lock);
    *(engine->first ? &engine->last->next : &engine->first) = task;
    engine->last = task;
    engine->unfinished++;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_broadcast(&engine->changed);
    return PyLong_FromUnsignedLongLong(++engine->submitted);
}

static PyThreadState *run_task(Engine *engine, const Task *task, PyThreadState *released) {
    Call call = {.engine = engine,
                 .plan = (Plan *)task->plan,
                 .source = data_of(task->source),
                 .target = data_of(task->target),
                 .owners = {task->source, task->target},
                 .released = released,
                 .recording = NEW_CALL,
                 .site = task->site,
                 .asynchronous = true};
    bool prepared = task->plan != Py_None && !engine->stopped;
    Outcome outcome = prepared ? perform_call(&call) : DISAGREED;
    if (outcome == DONE) return call.released;
    hold_gil(&call);
    if (outcome == FAILED) {
        report_failure(&call);
        PyErr_Clear(); /* the task finds the communicator broken, and hands the error to its handle */
    }
    engine->disagreed = prepared && outcome == DISAGREED;
    PyObject *result = PyObject_CallNoArgs(task->in_python);
    if (!result) PyErr_WriteUnraisable(task->in_python);
    Py_XDECREF(result);
    return PyEval_SaveThread();
}

/* work(ticket, seconds): runs or waits for queued calls until that one is complete, which gives
 * True, until nothing has happened for that long, or until a stopped engine is idle. */
PyObject *engine_work(Engine *engine, PyObject *arguments) {
    unsigned long long ticket;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "Kd", &ticket, &seconds)) return NULL;
    if (engine->completed >= ticket) Py_RETURN_TRUE;
    PyThreadState *released = PyEval_SaveThread();
    pthread_mutex_lock(&engine->lock);
    while (engine->completed < ticket) {
        Task *task = engine->first;
        if (!task && !engine->running && engine->stopped) break;
        if (!task || engine->running) {
            uint64_t limit = now() + (uint64_t)(seconds * 1e9);
            struct timespec until = {(time_t)(limit / 1000000000u), (long)(limit % 1000000000u)};
            if (pthread_cond_timedwait(&engine->changed, &engine->lock, &until)) break;
            continue;
        }
        engine->first = task->next;
        engine->running = true;
        pthread_mutex_unlock(&engine->lock);
        released = run_task(engine, task, released);
        free(task);
        pthread_mutex_lock(&engine->lock);
        engine->running = false;
        engine->unfinished--;
        engine->completed++;
        pthread_cond_broadcast(&engine->changed);
    }
    pthread_mutex_unlock(&engine->lock);
    PyEval_RestoreThread(released);
    return PyBool_FromLong(engine->completed >= ticket);
}
