/* Runs a compiled schedule. The steps describe one chunk; several lanes each take a chunk through
 * them, so that one lane's arithmetic overlaps the others' transfers. */
#include <stdlib.h>
#include <string.h>

#include "link.h"

enum { MAX_LANES = 64, OUT_OF_MEMORY = -1 };

typedef struct {
    size_t chunk, step, posted, finished;
    Request *requests;
} Lane;

typedef struct {
    Link *link;
    Node *node;
    Waiter *waiter;
    const Program *program;
    char *source, *target;
    Lane lanes[MAX_LANES];
    bool moved;
} Run;

static inline bool needs_node(const Step *step) { return step->verb == NODE_REDUCE || step->verb == NODE_GATHER; }

static inline bool finished(const Run *run, const Lane *lane) { return lane->chunk >= run->program->chunks; }

static char *address(const Run *run, const Lane *lane, Place place) {
    if (place.buffer == SCRATCH)
        return run->link->scratch + (size_t)(lane - run->lanes) * run->program->lane_bytes + place.at;
    return (place.buffer == SOURCE ? run->source : run->target) + lane->chunk * run->program->stride + place.at;
}

static size_t extent(const Run *run, const Lane *lane, const Step *step) {
    int64_t left = step->total - (int64_t)(lane->chunk * run->program->stride);
    return (size_t)(left < 0 ? 0 : left < step->bytes ? left : step->bytes);
}

static Outcome perform(Run *run, Lane *lane, const Step *step, size_t bytes) {
    const Program *program = run->program;
    char *to = address(run, lane, step->to);
    const char *from = address(run, lane, step->from);
    switch (step->verb) {
    case SEND:
    case RECEIVE:
        return link_post(run->link, run->waiter, step->verb == SEND, step->verb == SEND ? from : to,
                         bytes >> step->halved, (int)step->peer, FIRST_LANE_TAG + (int)(lane - run->lanes),
                         &lane->requests[lane->posted++]);
    case FOLD: {
        const char *sources[step->fan], *other = address(run, lane, (Place){SCRATCH, step->others_at});
        for (int64_t index = 0; index < step->fan; index++)
            sources[index] = index == step->peer ? from : other + (index - (index > step->peer)) * step->bytes;
        program->fold(&(Operands){&to, sources, 1, (int)step->fan, (int)step->divisor}, bytes);
        break;
    }
    case COPY:
        if (to != from) kernels->copy(to, from, bytes);
        break;
    case NARROW: kernels->narrow[program->wire_type](to, from, bytes / sizeof(float)); break;
    case WIDEN: kernels->widen[program->wire_type](to, from, bytes / sizeof(float)); break;
    }
    return DONE;
}

/* Takes a lane as far as it can go without waiting or meeting the node. */
static Outcome advance(Run *run, Lane *lane) {
    const Program *program = run->program;
    while (!finished(run, lane)) {
        if (lane->step == program->step_count) {
            lane->step = 0;
            lane->chunk += program->lanes;
            continue;
        }
        const Step *step = &program->steps[lane->step];
        if (needs_node(step)) break;
        if (step->verb == AWAIT) {
            TRY(link_poll(run->link, run->waiter, lane->requests, lane->posted, &lane->finished));
            if (lane->finished < lane->posted) break;
            lane->posted = lane->finished = 0;
        } else {
            size_t bytes = extent(run, lane, step);
            if (bytes) TRY(perform(run, lane, step, bytes));
        }
        lane->step++;
        run->moved = true;
    }
    return DONE;
}

static Outcome advance_all(void *argument) {
    Run *run = argument;
    for (size_t index = 0; index < run->program->lanes; index++) TRY(advance(run, &run->lanes[index]));
    return DONE;
}

static Outcome perform_with_node(Run *run, Lane *lane) {
    const Step *step = &run->program->steps[lane->step];
    Node *node = run->node;
    const int64_t bytes = (int64_t)extent(run, lane, step);
    Span shares[node->size];
    size_t longest = 0;
    for (int rank = 0; rank < node->size; rank++) {
        Span share = run->program->spans[step->spans_at + rank];
        if (share.at > bytes) share.at = bytes;
        if (share.at + share.bytes > bytes) share.bytes = bytes - share.at;
        if ((size_t)share.bytes > longest) longest = (size_t)share.bytes;
        shares[rank] = share;
    }
    const char *from = address(run, lane, step->from);
    char *to = address(run, lane, step->to);
    run->waiter->meanwhile = advance_all;
    run->waiter->meanwhile_argument = run;
    Outcome outcome = step->verb == NODE_GATHER
                          ? node_move(node, run->waiter, run->program->digest,
                                      &(Movement){false, &shares[node->rank], shares, longest, NULL}, from, to)
                          : node_reduce(node, run->waiter, run->program->digest,
                                        &(Reduction){run->program->fold, 1, TO_OWNERS, shares, (size_t)bytes}, from,
                                        to + shares[node->rank].at);
    run->waiter->meanwhile = NULL;
    lane->step++;
    run->moved = true;
    return outcome;
}

/* A node's ranks must take their node steps in one order, whichever lane is ready first. That order
 * gathers a chunk only after the reductions of the chunks in all the other lanes. Returns the lane
 * that holds the next such step, if it has arrived there. */
static Lane *due_for_node(Run *run, size_t reduce_step, size_t gather_step) {
    const Program *program = run->program;
    Lane *next = NULL;
    size_t next_turn = SIZE_MAX, next_step = 0;
    for (Lane *lane = run->lanes; lane < run->lanes + program->lanes; lane++) {
        for (size_t gathers = 0; gathers < 2; gathers++) {
            size_t step = gathers ? gather_step : reduce_step;
            if (step == SIZE_MAX) continue;
            size_t chunk = lane->chunk + (lane->step > step ? program->lanes : 0);
            size_t turn = 2 * (chunk + gathers * (program->lanes - 1)) + gathers;
            if (chunk < program->chunks && turn < next_turn) {
                next_turn = turn;
                next_step = step;
                next = lane;
            }
        }
    }
    return next && next->step == next_step ? next : NULL;
}

static bool reserve(void **memory, size_t *capacity, size_t bytes) {
    if (bytes <= *capacity) return true;
    free(*memory);
    *memory = aligned_alloc(LINE, (bytes + LINE - 1) / LINE * LINE);
    *capacity = *memory ? bytes : 0;
    return *memory != NULL;
}

Outcome link_run(Link *link, Node *node, Waiter *waiter, const Program *program, const char *source, char *target) {
    size_t widest = 1, posted = 0, reduce_step = SIZE_MAX, gather_step = SIZE_MAX;
    for (size_t index = 0; index < program->step_count; index++) {
        int64_t verb = program->steps[index].verb;
        posted = verb == AWAIT ? 0 : posted + (verb == SEND || verb == RECEIVE);
        if (posted > widest) widest = posted;
        if (verb == NODE_REDUCE) reduce_step = index;
        if (verb == NODE_GATHER) gather_step = index;
    }
    if (program->lanes > MAX_LANES ||
        !reserve((void **)&link->scratch, &link->scratch_bytes, program->lanes * program->lane_bytes + LINE) ||
        !reserve((void **)&link->requests, &link->request_capacity, program->lanes * widest * sizeof(Request))) {
        waiter->mpi_error = OUT_OF_MEMORY;
        return FAILED;
    }
    /* A rank with no source or no target never touches it, but its address is still computed. */
    Run run = {link,  node, waiter, program, source ? (char *)source : link->scratch, target ? target : link->scratch,
               {{0}}, false};
    for (size_t index = 0; index < program->lanes; index++)
        run.lanes[index] = (Lane){.chunk = index, .requests = link->requests + index * widest};

    for (Stall stall = {0};;) {
        run.moved = false;
        TRY(advance_all(&run));
        Lane *due = due_for_node(&run, reduce_step, gather_step);
        if (due) TRY(perform_with_node(&run, due));

        int late[MAX_LANES], late_count = 0;
        bool all_finished = true;
        for (Lane *lane = run.lanes; lane < run.lanes + program->lanes; lane++) {
            all_finished &= finished(&run, lane);
            if (lane->finished < lane->posted) late[late_count++] = lane->requests[lane->finished].peer;
        }
        if (all_finished) return DONE;
        if (run.moved)
            stall = (Stall){0};
        else if (link_pause(waiter, &stall))
            TRY(waiter->stalled(waiter, stall.waited, late, late_count));
    }
}
