/* One call from start to end: its record, its route, and the GIL. */
#include "engine.h"

static void begin_record(Waiter *waiter) {
    Call *call = (Call *)waiter;
    Engine *engine = call->engine;
    const Plan *plan = call->plan;
    Record *record = call->recording == SAME_CALL ? record_at(engine->last_record) : NULL;
    if (record) {
        record->digest = (uint64_t)plan->digest;
        record->bytes = (uint64_t)plan->recorded_bytes;
        record->label = (uint32_t)plan->label;
        record->state = RUNNING;
    } else if (call->recording == NEW_CALL) {
        engine->last_record = record_begin((Record){.digest = (uint64_t)plan->digest,
                                                    .bytes = (uint64_t)plan->recorded_bytes,
                                                    .group = engine->group,
                                                    .sequence = ++engine->sequence,
                                                    .peer = (int32_t)plan->root,
                                                    .label = (uint32_t)plan->label,
                                                    .site = (uint16_t)(call->site < 0 ? calling_site() : call->site),
                                                    .asynchronous = call->asynchronous});
    }
}

static void release_gil(Waiter *waiter) {
    Call *call = (Call *)waiter;
    if (!call->released) call->released = PyEval_SaveThread();
}

void hold_gil(Call *call) {
    if (call->released) PyEval_RestoreThread(call->released);
    call->released = NULL;
}

static Outcome report_stall(Waiter *waiter, uint64_t nanoseconds, const int *late, int late_count) {
    Call *call = (Call *)waiter;
    hold_gil(call);
    PyObject *result = NULL, *ranks = PyErr_CheckSignals() ? NULL : PyTuple_New(late_count);
    for (int index = 0; ranks && index < late_count; index++)
        PyTuple_SetItem(ranks, index, PyLong_FromLong(late[index]));
    if (ranks) result = PyObject_CallFunction(call->engine->on_stall, "dN", (double)nanoseconds / 1e9, ranks);
    if (!result) return FAILED;
    Py_DECREF(result);
    release_gil(waiter);
    return DONE;
}

static Outcome agree(Call *call, const Ride *ride, const char *source, char *target) {
    Engine *engine = call->engine;
    uint64_t digest = (uint64_t)call->plan->digest;
    if (!engine->linked) return node_meet(&engine->node, &call->waiter, digest, 0);
    return link_agree(&engine->link, &engine->node, &call->waiter, digest, ride, source, target);
}

static Outcome run_steps(Call *call, Fold *fold, const char *source, char *target) {
    const Plan *plan = call->plan;
    Engine *engine = call->engine;
    Waiter *waiter = &call->waiter;
    TRY(agree(call, &(Ride){0}, NULL, NULL));
    announce_posted(waiter);
    waiter->agreed_at = now();
    release_gil(waiter);
    for (int64_t rank = plan->notified_from; rank < plan->notified_to; rank++) {
        Request request;
        TRY(link_post(&engine->link, waiter, true, plan->notice, plan->notice_bytes, (int)rank, NOTICE_TAG, &request));
        TRY(link_await(&engine->link, waiter, &request, 1));
    }
    Program program = {plan->steps,          plan->step_count,         (size_t)plan->chunks, (size_t)plan->stride,
                       (size_t)plan->lanes,  (size_t)plan->lane_bytes, plan->spans,          fold,
                       (int)plan->wire_type, (uint64_t)plan->digest};
    return link_run(&engine->link, &engine->node, waiter, &program, source, target);
}

static Outcome follow_route(Call *call) {
    const Plan *plan = call->plan;
    Node *node = &call->engine->node;
    const char *source = call->source;
    char *target = call->target;
    Fold *fold = kernels->fold[plan->type][plan->op];
    const int divisor = (int)plan->divisor;
    switch (plan->route) {
    case REDUCE_ON_NODE:
        return node_reduce(node, &call->waiter, (uint64_t)plan->digest,
                           &(Reduction){fold, divisor, (int)plan->deliver_to, plan->spans, (size_t)plan->bytes}, source,
                           target);
    case MOVE_ON_NODE:
        return node_move(
            node, &call->waiter, (uint64_t)plan->digest,
            &(Movement){plan->dealt, plan->spans + node->size, plan->spans, (size_t)plan->longest, &call->plan->trial},
            source, target);
    case RIDE:
        return agree(call, &(Ride){fold, divisor, (size_t)plan->bytes, plan->spans[0], plan->spans[1]}, source, target);
    case RUN_STEPS: return run_steps(call, fold, source, target);
    default: return agree(call, &(Ride){0}, NULL, NULL);
    }
}

/* Starts and ends with the GIL in either state; `released` tells which. */
Outcome perform_call(Call *call) {
    Engine *engine = call->engine;
    call->waiter = (Waiter){.posted = begin_record,
                            .settle = release_gil,
                            .stalled = report_stall,
                            .crowded = engine->node.crowded || call->asynchronous,
                            .beside_caller = call->asynchronous};
    Outcome outcome = follow_route(call);
    announce_posted(&call->waiter);
    if (call->recording != UNRECORDED)
        record_end(engine->last_record,
                   outcome == DONE        ? SUCCEEDED
                   : outcome == DISAGREED ? MISMATCHED
                                          : BROKE,
                   call->waiter.agreed_at, &engine->totals);
    return outcome;
}

/* Tells Python that the communicator is broken. The hook raises the error that the caller sees. */
void report_failure(Call *call) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    call->engine->stopped = true;
    Py_XDECREF(PyObject_CallFunction(call->engine->on_failure, "Oi(OOO)", error ? error : Py_None,
                                     call->waiter.mpi_error, call->plan, call->owners[0], call->owners[1]));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}
