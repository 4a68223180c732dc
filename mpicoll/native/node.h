/* Collectives among the ranks of one node, through memory that all of them map.
 *
 * Each rank has a desk in that memory:
 *   two mailboxes, used in turn. Every call opens with a meeting: each rank posts the call's digest
 *     and a small payload, and reads everyone else's. A rank cannot be two meetings ahead of a peer,
 *     so two mailboxes are enough, and a finished meeting means that the previous call is over.
 *   a progress counter and a few slots, through which large arrays pass round by round.
 * A share is the part of an array that one rank reduces. A piece is what one round moves of a share.
 * A segment is a comm.empty allocation, which peers read and write where it lies. */
#ifndef MPICOLL_NODE_H
#define MPICOLL_NODE_H

#include "kernels.h"
#include "trial.h"
#include "waiting.h"

enum { LINE = 64, MAILBOX_BYTES = 16384, SLOTS = 3, MAX_LOCAL_RANKS = 1024 };

typedef struct {
    _Alignas(2 * LINE) _Atomic uint32_t meeting;
    uint64_t digest;
    char inline_payload[LINE - 16]; /* crosses between cores together with the flag */
    char payload[MAILBOX_BYTES];
} Mailbox;

typedef struct {
    _Alignas(2 * LINE) _Atomic uint32_t progress;
    _Alignas(2 * LINE) _Atomic uint32_t sleepers;
    Mailbox mailboxes[2];
} Desk;

typedef struct {
    int64_t id;
    char *base; /* rank 0's array; rank r's lies r strides on */
    size_t stride;
} Segment;

typedef struct {
    int rank, size;
    bool crowded;     /* there are more ranks than cores */
    const int *ranks; /* each local rank's rank in the communicator */
    char *memory;
    size_t desk_stride, slot_bytes;
    size_t cache_bytes; /* this rank's part of the last-level cache */
    uint32_t meeting, progress;
    size_t lent_bytes; /* of the last meeting's payload, whose lines now lie in the peers' caches */
    Segment *segments;
    int segment_count;
} Node;

typedef struct {
    int64_t at, bytes;
} Span;

/* Where a rank's arrays lie; the payload of a large call's meeting. Segment 0 is private memory. */
typedef struct {
    int64_t source_segment, source_at, target_segment, target_at;
} Whereabouts;

enum { TO_ALL = -1, TO_OWNERS = -2 };

typedef struct {
    Fold *fold;
    int divisor;
    int deliver_to; /* a rank, TO_ALL or TO_OWNERS */
    const Span *shares;
    size_t bytes;
} Reduction;

/* A rank offers one span of its source to all, or (dealt) one span to each rank. */
typedef struct {
    bool dealt;
    const Span *offers;
    const Span *takes; /* where each rank's offer lands in this rank's target */
    size_t longest;    /* of every rank's offers */
    Trial *trial;      /* NULL: always cached stores */
} Movement;

#define DESK_HEADER ((sizeof(Desk) + 4095) / 4096 * 4096)

static inline Desk *desk_of(const Node *node, int rank) {
    return (Desk *)(node->memory + (size_t)rank * node->desk_stride);
}

static inline char *slot_of(const Node *node, int rank, size_t slot) {
    return (char *)desk_of(node, rank) + DESK_HEADER + slot * node->slot_bytes;
}

/* A slot cut into a piece for each rank. */
static inline size_t dealt_piece(const Node *node) { return node->slot_bytes / (size_t)node->size / LINE * LINE; }

/* Two ranks have two trays in their first slots, and swap them every round: this one holds the peer's
 * piece of the round before, and takes this rank's next. A core that has just read a line can write it
 * far sooner than a core that has to win it back. */
static inline char *tray_of(const Node *node, int peer, size_t round, size_t stride) {
    return round % 2 ? slot_of(node, peer, 0) + node->rank * stride : slot_of(node, node->rank, 0) + peer * stride;
}

static inline char *payload_of(const Node *node, int rank, uint32_t meeting, size_t bytes) {
    Mailbox *mailbox = &desk_of(node, rank)->mailboxes[meeting & 1];
    return bytes <= sizeof mailbox->inline_payload ? mailbox->inline_payload : mailbox->payload;
}

/* Where to write the payload of the next meeting, and where to read a rank's from the last. */
static inline char *outbox(const Node *node, size_t bytes) {
    return payload_of(node, node->rank, node->meeting + 1, bytes);
}

static inline const char *inbox(const Node *node, int rank, size_t bytes) {
    return payload_of(node, rank, node->meeting, bytes);
}

/* The bytes of a span that fall in the given round. */
static inline size_t piece_bytes(size_t span_bytes, size_t round, size_t piece) {
    size_t before = round * piece;
    return span_bytes <= before ? 0 : span_bytes - before < piece ? span_bytes - before : piece;
}

Outcome node_meet(Node *node, Waiter *waiter, uint64_t digest, size_t payload_bytes);
Outcome node_meet_large(Node *node, Waiter *waiter, uint64_t digest, const char *source, const char *target);
Outcome node_finish_round(Node *node, Waiter *waiter);
bool node_find_sources(const Node *node, const char **sources);
bool node_find_targets(const Node *node, char **targets);

Outcome node_reduce(Node *node, Waiter *waiter, uint64_t digest, const Reduction *reduction, const char *source,
                    char *target);
Outcome node_move(Node *node, Waiter *waiter, uint64_t digest, const Movement *movement, const char *source,
                  char *target);

#endif
