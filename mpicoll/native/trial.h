/* Chooses between cached and streaming stores into a slot, by timing both on the job's own calls.
 *
 * Within one cache domain a reader takes cached lines fastest. Between domains the writer has to win
 * each line back before it can refill it, and going through memory is twice as fast. What the kernel
 * reports cannot tell the two apart: a virtual machine hides the domains, and moves its cores. */
#ifndef MPICOLL_TRIAL_H
#define MPICOLL_TRIAL_H

#include <stdbool.h>
#include <stdint.h>

/* A period opens with SAMPLES stretches of the way in use, and then as many of the other. */
enum { TRIAL_PERIOD = 128, TRIAL_SAMPLES = 3 };

typedef struct {
    uint32_t stretch; /* within the period */
    bool streaming;
    uint64_t best[2]; /* nanoseconds a round, for cached and for streaming stores */
} Trial;

static inline bool trial_streams(const Trial *trial) {
    return trial->streaming != (trial->stretch / TRIAL_SAMPLES == 1);
}

/* Page faults and interrupts only ever add time, so each way is judged by its best. */
static inline void trial_record(Trial *trial, uint64_t nanoseconds) {
    uint64_t *best = &trial->best[trial_streams(trial)];
    if (trial->stretch < 2 * TRIAL_SAMPLES && (trial->stretch % TRIAL_SAMPLES == 0 || nanoseconds < *best))
        *best = nanoseconds;
    trial->stretch = (trial->stretch + 1) % TRIAL_PERIOD;
    if (trial->stretch == 2 * TRIAL_SAMPLES) trial->streaming = trial->best[true] < trial->best[false];
}

#endif
