/* A stand-in for libnccl.so.2, for tests on machines with no GPU. It moves and reduces host memory
 * between real processes, and enforces NCCL's documented rules: equal counts, types and order on all
 * ranks, in-place offsets, and matched groups. Its arithmetic has NCCL's faults on purpose: min and
 * max drop NaN, 16-bit floats round at every hop, and sums are not in rank order.
 *
 * Calls only make jobs. The stream model in __init__.py runs them. STANDIN_FAULT stages failures. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    OK,
    CUDA_ERROR,
    SYSTEM_ERROR,
    INTERNAL_ERROR,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    IN_PROGRESS,
    TIMEOUT
};
enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV };
enum { SUM, PROD, MAX, MIN, AVG };
enum { CHUNK = 1 << 18, MOST_OPS = 256 };
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct {
    char path[128];
} Id;
typedef struct {
    size_t kind, count, type, op, root;
} Signature;
typedef struct {
    atomic_int full;
    Signature signature;
    char data[CHUNK];
} Pipe;
typedef struct {
    atomic_int arrived;
    Pipe pipes[];
} Shared;
typedef struct {
    Shared *shared;
    int rank, size;
    atomic_int error, ended;
} Comm;
typedef struct {
    Comm *comm;
    Signature signature;
    const char *send;
    char *recv;
    int peer;
} Op;
typedef struct {
    int count;
    void *stream;
    Op ops[MOST_OPS];
} Job;
typedef struct {
    Comm *comm;
    Pipe *pipe;
    int sends, done;
    Signature signature;
    char *data;
    size_t left;
} Transfer;

void (*standin_enqueue)(void *stream, Job *job); /* unset: calls return at once, for timing */
char standin_algorithms[256];
int standin_open, standin_aborted;
static _Thread_local int depth;
static _Thread_local Job *open_job;

static int fault(const char *name) { return getenv("STANDIN_FAULT") && !strcmp(getenv("STANDIN_FAULT"), name); }

int ncclGetVersion(int *version) {
    *version = fault("version") ? 22101 : 23207;
    return OK;
}
const char *ncclGetErrorString(int status) {
    return status == REMOTE_ERROR ? "remote process exited" : "stand-in error";
}

int ncclGetUniqueId(Id *id) {
    if (fault("id")) return SYSTEM_ERROR;
    memset(id, 0, sizeof *id);
    snprintf(id->path, sizeof id->path, "%s/nccl-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    return close(mkstemp(id->path)) ? SYSTEM_ERROR : OK;
}

int ncclCommInitRankConfig(Comm **made, int size, Id id, int rank, void *config) {
    if (rank < 0 || rank >= size) return INVALID_ARGUMENT;
    if (fault("init-fails")) return TIMEOUT; /* a status that CuPy has no name for */
    while (fault("init-hangs")) sleep(1);
    size_t bytes = sizeof(Shared) + sizeof(Pipe) * size * size;
    int file = open(id.path, O_RDWR);
    if (file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
    Comm *comm = *made = calloc(1, sizeof *comm);
    *comm = (Comm){mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank, size};
    close(file);
    if (++comm->shared->arrived == size) unlink(id.path);
    while (comm->shared->arrived < size) usleep(200);
    if (getenv("NCCL_ALGO") && strlen(standin_algorithms) < 200) strcat(standin_algorithms, getenv("NCCL_ALGO"));
    standin_open++;
    return OK;
}

int ncclCommDestroy(Comm *comm) {
    standin_open--;
    return atomic_exchange(&comm->ended, 1) ? INVALID_ARGUMENT : OK;
}
int ncclCommAbort(Comm *comm) {
    standin_aborted++;
    return ncclCommDestroy(comm);
}
int ncclCommGetAsyncError(Comm *comm, int *error) {
    *error = comm->error;
    return comm->ended ? INVALID_ARGUMENT : OK;
}
int ncclCommCount(Comm *comm, int *count) {
    *count = comm->size;
    return OK;
}
int ncclCommUserRank(Comm *comm, int *rank) {
    *rank = comm->rank;
    return OK;
}
int ncclCommCuDevice(Comm *comm, int *device) {
    *device = 0;
    return OK;
}
int ncclCommInitAll(void) { return INVALID_USAGE; }
int ncclCommSplit(void) { return INVALID_USAGE; }
int ncclBcast(void) { return INVALID_USAGE; }

int ncclGroupStart(void) {
    depth++;
    return OK;
}

int ncclGroupEnd(void) {
    if (!depth) return INVALID_USAGE;
    if (--depth == 0 && open_job) {
        standin_enqueue(open_job->stream, open_job);
        open_job = NULL;
    }
    return OK;
}

static int add(Comm *comm, void *stream, Signature call, const char *send, char *recv, int peer) {
    if (!standin_enqueue) return OK;
    if (comm->ended || call.type > 9 || call.op > AVG || call.root >= (size_t)comm->size || peer < 0 ||
        peer >= comm->size)
        return INVALID_ARGUMENT;
    size_t piece = call.count * SIZES[call.type], sent = piece, received = piece;
    int is_root = call.root == (size_t)comm->rank;
    const char *in_place = send;
    if (call.kind == REDUCE_SCATTER) sent *= comm->size, in_place = send + comm->rank * piece;
    if (call.kind == ALL_GATHER) received *= comm->size, in_place = send - comm->rank * piece;
    if (call.kind == RECV || (call.kind == BROADCAST && !is_root)) sent = 0;
    if (call.kind == SEND || (call.kind == REDUCE && !is_root)) received = 0;
    if ((sent && !send) || (received && !recv) || (uintptr_t)send % SIZES[call.type] ||
        (uintptr_t)recv % SIZES[call.type])
        return INVALID_ARGUMENT;
    if (sent && received && send < recv + received && recv < send + sent && recv != in_place) return INVALID_ARGUMENT;
    if (open_job && (open_job->stream != stream || open_job->count == MOST_OPS || call.kind < SEND))
        return INVALID_USAGE;
    ncclGroupStart();
    if (!open_job) (open_job = calloc(1, sizeof(Job)))->stream = stream;
    open_job->ops[open_job->count++] = (Op){comm, call, send, recv, peer};
    return ncclGroupEnd();
}

#define REDUCTION const void *send, void *recv, size_t count, int type, int op
#define END Comm *comm, void *stream
int ncclAllReduce(REDUCTION, END) {
    return add(comm, stream, (Signature){ALL_REDUCE, count, type, op, 0}, send, recv, 0);
}
int ncclReduce(REDUCTION, int root, END) {
    return add(comm, stream, (Signature){REDUCE, count, type, op, root}, send, recv, 0);
}
int ncclReduceScatter(REDUCTION, END) {
    return add(comm, stream, (Signature){REDUCE_SCATTER, count, type, op, 0}, send, recv, 0);
}
int ncclBroadcast(const void *send, void *recv, size_t count, int type, int root, END) {
    return add(comm, stream, (Signature){BROADCAST, count, type, 0, root}, send, recv, 0);
}
int ncclAllGather(const void *send, void *recv, size_t count, int type, END) {
    return add(comm, stream, (Signature){ALL_GATHER, count, type, 0, 0}, send, recv, 0);
}
int ncclSend(const void *send, size_t count, int type, int peer, END) {
    return add(comm, stream, (Signature){SEND, count, type, 0, 0}, send, NULL, peer);
}
int ncclRecv(void *recv, size_t count, int type, int peer, END) {
    return add(comm, stream, (Signature){RECV, count, type, 0, 0}, NULL, recv, peer);
}

static Transfer transfer(const Op *op, int sends, int peer, const char *data, size_t bytes) {
    Comm *comm = op->comm;
    Signature signature = op->signature;
    if (signature.kind == RECV) signature.kind = SEND;
    Pipe *pipe = &comm->shared->pipes[sends ? comm->rank * comm->size + peer : peer * comm->size + comm->rank];
    return (Transfer){comm, pipe, sends, 0, signature, (char *)data, bytes};
}

/* Like NCCL's kernels, it ends only when it is done or the communicator is aborted. */
static int move(Transfer *transfers, int count) {
    for (int left = count, idle = 0; left; idle++ < 200 ? sched_yield() : usleep(200)) {
        for (Transfer *one = transfers; one < transfers + count; one++) {
            if (one->comm->ended) return 0;
            int behind = one->done || one->comm->error || one->pipe->full == one->sends;
            for (Transfer *earlier = transfers; earlier < one; earlier++)
                behind |= earlier->pipe == one->pipe && earlier->sends == one->sends && !earlier->done;
            if (behind) continue;
            if (!one->sends && memcmp(&one->pipe->signature, &one->signature, sizeof(Signature))) {
                one->comm->error = INVALID_USAGE;
                continue;
            }
            size_t bytes = one->left < CHUNK ? one->left : CHUNK;
            one->pipe->signature = one->signature;
            if (bytes)
                one->sends ? memcpy(one->pipe->data, one->data, bytes) : memcpy(one->data, one->pipe->data, bytes);
            one->pipe->full = one->sends;
            one->data += bytes;
            left -= one->done = !(one->left -= bytes);
            idle = 0;
        }
    }
    return 1;
}

static float widen(uint16_t half) {
    union {
        uint32_t bits;
        float value;
    } both = {(uint32_t)half << 16};
    return both.value;
}
static uint16_t narrow(float value) {
    union {
        float value;
        uint32_t bits;
    } both = {value};
    return (both.bits + 0x7fff + (both.bits >> 16 & 1)) >> 16;
}

#define SAME(value) (value)
#define FOLD(number, type, wide, read, write, is_float)                                   \
    case number:                                                                          \
        for (size_t at = 0; at < call.count; at++) {                                      \
            type total = 0;                                                               \
            for (int turn = 0; turn < size; turn++) {                                     \
                type next = ((const type *)pieces)[(at + turn) % size * call.count + at]; \
                if (call.op == AVG && is_float) next = write(read(next) / size);          \
                wide a = read(total), b = read(next);                                     \
                total = !turn             ? next                                          \
                        : call.op == PROD ? write(a * b)                                  \
                        : call.op == MAX  ? (a > b || b != b ? total : next)              \
                        : call.op == MIN  ? (a < b || b != b ? total : next)              \
                                          : write(a + b);                                 \
            }                                                                             \
            ((type *)result)[at] = call.op == AVG && !is_float ? total / size : total;    \
        }                                                                                 \
        break;

static void fold(Signature call, int size, const char *pieces, char *result) {
    switch (call.type) {
        FOLD(0, int8_t, int8_t, SAME, SAME, 0)
        FOLD(1, uint8_t, uint8_t, SAME, SAME, 0) FOLD(2, int32_t, int32_t, SAME, SAME, 0)
            FOLD(3, uint32_t, uint32_t, SAME, SAME, 0) FOLD(4, int64_t, int64_t, SAME, SAME, 0)
                FOLD(5, uint64_t, uint64_t, SAME, SAME, 0) FOLD(6, _Float16, float, SAME, SAME, 1)
                    FOLD(7, float, float, SAME, SAME, 1) FOLD(8, double, double, SAME, SAME, 1)
                        FOLD(9, uint16_t, float, widen, narrow, 1)
    }
}

static void run_collective(const Op *op) {
    Signature call = op->signature;
    int size = op->comm->size, rank = op->comm->rank, count = 0;
    size_t piece = call.count * SIZES[call.type];
    char *pieces = malloc(piece * size + 1);
    Transfer transfers[2 * size];
    if (fault("async-error")) op->comm->error = REMOTE_ERROR;
    while (fault("stall") && !op->comm->ended) usleep(1000);
    for (int peer = 0; peer < size; peer++) {
        const char *sent = op->send + (call.kind == REDUCE_SCATTER ? peer * piece : 0);
        transfers[count++] =
            transfer(op, 1, peer, sent, call.kind != BROADCAST || call.root == (size_t)rank ? piece : 0);
        transfers[count++] = transfer(op, 0, peer, pieces + peer * piece,
                                      call.kind != BROADCAST || call.root == (size_t)peer ? piece : 0);
    }
    if (move(transfers, count)) {
        if (call.kind == BROADCAST)
            memcpy(op->recv, pieces + call.root * piece, piece);
        else if (call.kind == ALL_GATHER)
            memcpy(op->recv, pieces, piece * size);
        else if (call.kind != REDUCE || call.root == (size_t)rank)
            fold(call, size, pieces, op->recv);
    }
    free(pieces);
}

void standin_run(Job *job) {
    Transfer transfers[MOST_OPS];
    int count = 0;
    for (const Op *op = job->ops; op < job->ops + job->count; op++) {
        int sends = op->signature.kind == SEND;
        if (op->signature.kind < SEND)
            run_collective(op);
        else
            transfers[count++] = transfer(op, sends, op->peer, sends ? op->send : op->recv,
                                          op->signature.count * SIZES[op->signature.type]);
    }
    move(transfers, count);
    free(job);
}
