/* Collectives that only move bytes within a node: broadcast, the gathers, scatter and all-to-all. */
#include "node.h"

/* A rank maps a page of every slot that it reads, and that counts as its memory. */
enum { MAPPED_BYTES = 4 << 20 };
/* A long call is timed in stretches, so that it need not wait for the next to change its way. */
enum { STRETCH_ROUNDS = 32 };

typedef struct {
    Node *node;
    const Movement *movement;
    const char *source;
    char *target;
    size_t piece;
    Copy *deliver;
} Transfer;

static inline Span offer_to(const Movement *movement, int rank) { return movement->offers[movement->dealt ? rank : 0]; }

static void put(const Transfer *transfer, Copy *copy, char *place, int reader, size_t round) {
    Span offer = offer_to(transfer->movement, reader);
    size_t bytes = piece_bytes((size_t)offer.bytes, round, transfer->piece);
    if (bytes) copy(place, transfer->source + offer.at + round * transfer->piece, bytes);
}

static void take(const Transfer *transfer, const char *place, int writer, size_t round) {
    Span span = transfer->movement->takes[writer];
    size_t bytes = piece_bytes((size_t)span.bytes, round, transfer->piece);
    if (!bytes) return;
    char *target = transfer->target + span.at + round * transfer->piece;
    if (target != place) transfer->deliver(target, place, bytes);
}

static void keep_own(const Transfer *transfer, size_t round) {
    const int own = transfer->node->rank;
    Span offer = offer_to(transfer->movement, own);
    if ((size_t)offer.bytes > round * transfer->piece)
        take(transfer, transfer->source + offer.at + round * transfer->piece, own, round);
}

static Outcome move_in_one_step(const Transfer *transfer, Waiter *waiter, uint64_t digest, size_t bytes) {
    Node *node = transfer->node;
    const size_t stride = transfer->movement->dealt ? transfer->piece : 0;
    for (int reader = 0; reader < (stride ? node->size : 1); reader++)
        if (!stride || reader != node->rank)
            put(transfer, kernels->copy, outbox(node, bytes) + reader * stride, reader, 0);
    TRY(node_meet(node, waiter, digest, bytes));
    keep_own(transfer, 0);
    for (int writer = 0; writer < node->size; writer++)
        if (writer != node->rank) take(transfer, inbox(node, writer, bytes) + node->rank * stride, writer, 0);
    return DONE;
}

/* Each piece has one reader, which puts its own next piece for the writer in its place. */
static void swap_pieces(const Transfer *transfer, Copy *stage, size_t round) {
    const Node *node = transfer->node;
    const size_t piece = transfer->piece, stride = transfer->movement->dealt ? piece : 0;
    for (int offset = 1; offset < node->size; offset++) {
        const int peer = (node->rank + offset) % node->size;
        char *tray = tray_of(node, peer, round, stride);
        const Span in = transfer->movement->takes[peer], out = offer_to(transfer->movement, peer);
        const size_t taken = round ? piece_bytes((size_t)in.bytes, round - 1, piece) : 0;
        const size_t given = piece_bytes((size_t)out.bytes, round, piece);
        if (taken && given && stage == kernels->copy) {
            kernels->trade(transfer->target + in.at + (round - 1) * piece, taken, tray,
                           transfer->source + out.at + round * piece, given, transfer->deliver == kernels->stream);
        } else {
            if (taken) take(transfer, tray, peer, round - 1);
            put(transfer, stage, tray, peer, round);
        }
    }
}

/* Each piece has many readers, so a rank fills two places of its own in turn. */
static void publish_pieces(const Transfer *transfer, Copy *stage, size_t round) {
    const Node *node = transfer->node;
    put(transfer, stage, slot_of(node, node->rank, 0) + round % 2 * transfer->piece, 0, round);
    for (int offset = 1; round && offset < node->size; offset++) {
        const int peer = (node->rank + offset) % node->size;
        take(transfer, slot_of(node, peer, 0) + (round - 1) % 2 * transfer->piece, peer, round - 1);
    }
}

static Outcome move_through_slots(const Transfer *transfer, Waiter *waiter) {
    const Movement *movement = transfer->movement;
    const bool swapped = movement->dealt || transfer->node->size <= 2;
    const size_t pieces = (movement->longest + transfer->piece - 1) / transfer->piece;
    for (size_t round = 0; round <= pieces;) {
        const size_t left = pieces + 1 - round, rounds = left < 2 * STRETCH_ROUNDS ? left : STRETCH_ROUNDS;
        Copy *stage = movement->trial && trial_streams(movement->trial) ? kernels->stream : kernels->copy;
        const uint64_t started = now();
        for (const size_t end = round + rounds; round < end; round++) {
            keep_own(transfer, round);
            (swapped ? swap_pieces : publish_pieces)(transfer, stage, round);
            if (round < pieces) TRY(node_finish_round(transfer->node, waiter));
        }
        if (movement->trial) trial_record(movement->trial, (now() - started) / rounds);
    }
    return DONE;
}

static inline size_t smaller(size_t one, size_t other) { return one < other ? one : other; }

/* Large pieces cross faster, but a call needs a few for its ranks to work at the same time. */
static size_t piece_for(const Node *node, const Movement *movement) {
    const size_t size = (size_t)node->size, least = node->slot_bytes / 2, quarter = movement->longest / 4;
    if (movement->dealt) return dealt_piece(node);
    return smaller(quarter > least ? quarter : least, smaller(SLOTS * least, MAPPED_BYTES / size)) / LINE * LINE;
}

/* What the cache cannot hold is written past it. */
static Copy *delivery_for(const Node *node, const Movement *movement) {
    size_t touched = (size_t)movement->offers[0].bytes;
    for (int rank = 0; rank < node->size; rank++) touched += (size_t)movement->takes[rank].bytes;
    return touched > node->cache_bytes ? kernels->stream : kernels->copy;
}

Outcome node_move(Node *node, Waiter *waiter, uint64_t digest, const Movement *movement, const char *source,
                  char *target) {
    const size_t bytes = movement->longest * (size_t)(movement->dealt ? node->size : 1);
    if (bytes <= MAILBOX_BYTES)
        return move_in_one_step(&(Transfer){node, movement, source, target, movement->longest, kernels->copy}, waiter,
                                digest, bytes);
    TRY(node_meet_large(node, waiter, digest, source, target));
    return move_through_slots(
        &(Transfer){node, movement, source, target, piece_for(node, movement), delivery_for(node, movement)}, waiter);
}
