/* Collectives that only move bytes within a node: broadcast, the gathers, scatter and all-to-all. */
#include "node.h"

/* A rank maps a page of every slot that it reads, and that counts as its memory. */
enum { MAPPED_BYTES = 4 << 20 };

static inline int offer_count(const Node *node, const Movement *movement) { return movement->dealt ? node->size : 1; }

/* Which of any rank's offers is meant for this one. */
static inline size_t own_offer(const Node *node, const Movement *movement) {
    return movement->dealt ? (size_t)node->rank : 0;
}

static void keep_own(const Node *node, const Movement *movement, Copy *copy, const char *source, char *target,
                     size_t round, size_t piece) {
    Span take = movement->takes[node->rank];
    size_t bytes = piece_bytes((size_t)take.bytes, round, piece);
    if (!bytes) return;
    source += movement->offers[own_offer(node, movement)].at;
    if (source != target + take.at) copy(target + take.at + round * piece, source + round * piece, bytes);
}

static void stage(const Node *node, const Movement *movement, char *slot, const char *source, size_t round,
                  size_t piece) {
    for (int index = 0; index < offer_count(node, movement); index++) {
        Span offer = movement->offers[index];
        size_t bytes = piece_bytes((size_t)offer.bytes, round, piece);
        if (bytes && !(movement->dealt && index == node->rank))
            kernels->copy(slot + index * piece, source + offer.at + round * piece, bytes);
    }
}

static Outcome move_in_one_step(Node *node, Waiter *waiter, uint64_t digest, const Movement *movement,
                                const char *source, char *target) {
    const size_t piece = movement->longest, bytes = piece * (size_t)offer_count(node, movement);
    stage(node, movement, outbox(node, bytes), source, 0, piece);
    TRY(node_meet(node, waiter, digest, bytes));
    keep_own(node, movement, kernels->copy, source, target, 0, piece);
    for (int rank = 0; rank < node->size; rank++) {
        Span take = movement->takes[rank];
        if (take.bytes && rank != node->rank)
            kernels->copy(target + take.at, inbox(node, rank, bytes) + own_offer(node, movement) * piece,
                          (size_t)take.bytes);
    }
    return DONE;
}

static Outcome move_through_slots(Node *node, Waiter *waiter, const Movement *movement, const char *source,
                                  char *target) {
    const size_t size = (size_t)node->size, budget = MAPPED_BYTES / size, unshared = node->slot_bytes / 2;
    const size_t piece = (movement->dealt     ? node->slot_bytes / size
                          : unshared < budget ? unshared
                                              : budget) /
                         LINE * LINE;
    const size_t pieces = (movement->longest + piece - 1) / piece;
    size_t touched = (size_t)movement->offers[0].bytes;
    for (size_t rank = 0; rank < size; rank++) touched += (size_t)movement->takes[rank].bytes;
    Copy *deliver = touched > node->cache_bytes ? kernels->stream : kernels->copy;

    for (size_t round = 0; round <= pieces; round++) {
        keep_own(node, movement, deliver, source, target, round, piece);
        if (size > 1) stage(node, movement, slot_of(node, node->rank, round % 2), source, round, piece);
        for (size_t offset = 1; round && offset < size; offset++) {
            int rank = (int)((node->rank + offset) % size);
            Span take = movement->takes[rank];
            size_t bytes = piece_bytes((size_t)take.bytes, round - 1, piece);
            if (bytes)
                deliver(target + take.at + (round - 1) * piece,
                        slot_of(node, rank, (round - 1) % 2) + own_offer(node, movement) * piece, bytes);
        }
        if (round < pieces) TRY(node_finish_round(node, waiter));
    }
    return DONE;
}

Outcome node_move(Node *node, Waiter *waiter, uint64_t digest, const Movement *movement, const char *source,
                  char *target) {
    if (movement->longest * (size_t)offer_count(node, movement) <= MAILBOX_BYTES)
        return move_in_one_step(node, waiter, digest, movement, source, target);
    TRY(node_meet_large(node, waiter, digest, source, target));
    return move_through_slots(node, waiter, movement, source, target);
}
