#include "waiting.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FREE_POLLS = 128, SPIN_NANOSECONDS = 20000, COSTLY_YIELD_NANOSECONDS = 500000, REPORT_NANOSECONDS = 50000000 };

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

Advice stall_advice(Stall *stall, Waiter *waiter, uint64_t yield_nanoseconds) {
    if (!waiter->crowded && ++stall->polls < FREE_POLLS) {
        relax();
        return POLL_AGAIN;
    }
    if (!stall->since) stall->since = now();
    stall->waited = now() - stall->since;
    if (!waiter->crowded && stall->waited < SPIN_NANOSECONDS) return POLL_AGAIN;
    waiter->settle(waiter);
    if (stall->waited - stall->reported > REPORT_NANOSECONDS) {
        stall->reported = stall->waited;
        return REPORT;
    }
    if (stall->waited > yield_nanoseconds || waiter->napping) return SLEEP;
    sched_yield();
    /* A yield to a busy thread costs its whole time slice, while a sleeper gets the core back on waking. */
    waiter->napping = waiter->beside_caller && now() - stall->since - stall->waited > COSTLY_YIELD_NANOSECONDS;
    return POLL_AGAIN;
}

void sleep_on(_Atomic uint32_t *word, uint32_t seen, long nanoseconds) {
    struct timespec limit = {0, nanoseconds};
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &limit, NULL, 0);
}

void wake_all(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }
