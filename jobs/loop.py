"""The loop that the jobs share: resume, step, checkpoint, and stop when the scheduler asks."""

import statistics
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from typing import Any

from mpicoll import train
from mpicoll.jobs import progress


def train_until(
    state: train.State, options: Namespace, step: Callable[[], float], preemption: train.Preemption
) -> dict[str, Any]:
    """`step` trains on one batch and returns its loss."""
    comm, loss = state.comm, None
    checkpoints = train.Checkpoints(state, options.checkpoint, keep=options.keep) if options.checkpoint else None
    if checkpoints and (restored := checkpoints.load(options.resume_step)):
        loss = restored.extras.get("loss") if isinstance(restored.extras, dict) else None
        progress.say(comm, f"resumed from {restored.path}")
    start_step, waited_before = state.progress.steps, state.waited_seconds
    durations: deque[float] = deque(maxlen=1000)

    with progress.showing(comm, start_step, options.steps) as show:
        for number in range(start_step + 1, options.steps + 1):
            started = time.perf_counter()
            loss = step()
            durations.append(time.perf_counter() - started)
            show(number, loss)
            stopping = preemption.requested() and number < options.steps
            if checkpoints and (stopping or number == options.steps or number % options.checkpoint_every == 0):
                checkpoints.save({"loss": loss})
            if stopping:
                kept = "a checkpoint is saved" if checkpoints else "without --checkpoint, nothing is saved"
                progress.say(comm, f"stopping after step {number} on a signal: {kept}")
                preemption.exit()

    waited = (state.waited_seconds - waited_before) / max(state.progress.steps - start_step, 1)
    if options.save:
        train.save_weights(state, options.save)
    return {
        "start_step": start_step,
        "steps": state.progress.steps,
        "loss": loss,
        "ranks": comm.size,
        "device": comm.device,
        "step_seconds": statistics.median(durations) if durations else None,
        "communication_wait_seconds": comm.all_reduce(waited, op="avg"),
        "peak_memory_bytes": progress.peak_memory(comm),
    }
