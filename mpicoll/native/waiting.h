/* Waiting for other ranks: spin briefly, then yield, then sleep, and look up now and then. */
#ifndef MPICOLL_WAITING_H
#define MPICOLL_WAITING_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* FAILED means that the waiter's `stalled` hook gave up, or that MPI returned an error. */
typedef enum { DONE, DISAGREED, FAILED } Outcome;

#define TRY(call)                              \
    do {                                       \
        Outcome outcome_ = (call);             \
        if (outcome_ != DONE) return outcome_; \
    } while (0)

typedef struct Waiter Waiter;
struct Waiter {
    void (*posted)(Waiter *); /* called once: work put here hides behind the first flag's flight */
    void (*settle)(Waiter *); /* this will take a while */
    Outcome (*stalled)(Waiter *, uint64_t nanoseconds, const int *late, int late_count);
    Outcome (*meanwhile)(void *); /* other work to keep moving, or NULL */
    void *meanwhile_argument;
    bool crowded;                /* cores are shared, so spinning only delays the peer */
    bool beside_caller, napping; /* an async call, and one whose yields have proved costly */
    uint64_t agreed_at;          /* when a long call's agreement ended */
    int mpi_error;
};

/* One stretch of waiting. Start from zero, and again after any progress. */
typedef struct {
    uint64_t polls, since, waited, reported;
} Stall;

typedef enum { POLL_AGAIN, SLEEP, REPORT } Advice;

Advice stall_advice(Stall *stall, Waiter *waiter, uint64_t yield_nanoseconds);
void sleep_on(_Atomic uint32_t *word, uint32_t seen, long nanoseconds);
void wake_all(_Atomic uint32_t *word);

static inline void announce_posted(Waiter *waiter) {
    void (*posted)(Waiter *) = waiter->posted;
    waiter->posted = NULL;
    if (posted) posted(waiter);
}

static inline uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

#endif
