"""`mpicoll run grad-sync` and `mpicoll run zero`: one training loop, at ZeRO stage 0 or above."""

import math
import statistics
import time
from argparse import Namespace
from collections import deque
from typing import Any

import numpy as np

import mpicoll
from mpicoll import train
from mpicoll.jobs import data, mlp, progress

_EVALUATED_AT_ONCE = 512
_STEADY_STEPS = 1000


def run(comm: mpicoll.Communicator, options: Namespace) -> dict[str, Any]:
    preemption = train.Preemption(comm)
    progress.limit_threads(comm)
    dataset = train.on_every_rank(comm, lambda: data.load(options.data))
    widths = [dataset.features, *options.hidden, dataset.classes]
    # The rate depends on the step alone, so a run can be extended without changing its past.
    optimizer = train.AdamW(lambda step: options.lr * min(1, math.sqrt(_STEADY_STEPS / (step + 1))))
    trainer = train.Trainer(
        comm,
        mlp.parameters(widths, options.seed),
        optimizer,
        stage=options.stage,
        precision=options.precision,
        clip_norm=options.clip,
        groups={"*.bias": {"weight_decay": 0.0}},
        bucket_bytes=options.bucket_bytes,
        compress=options.compress,
        micro_batches=options.micro_batches or 4 if options.reproducible else None,
    )
    model = mlp.Mlp(trainer, len(widths) - 1)
    progress.say(comm, f"{dataset.description}: {dataset.train.length} samples, {dataset.classes} classes")
    progress.say(comm, f"MLP {'-'.join(map(str, widths))}, stage {options.stage}, {comm.size} x {comm.device} ({comm.device_reason})")

    checkpoints = train.Checkpoints(trainer, options.checkpoint, keep=options.keep) if options.checkpoint else None
    loss = None
    if checkpoints and (restored := checkpoints.load(options.resume_step)):
        loss = (restored.extras or {}).get("loss")
        progress.say(comm, f"resumed from {restored.path}")
    start_step, waited_before, durations = trainer.steps, trainer.waited_seconds, deque[float](maxlen=1000)

    with progress.showing(comm, start_step, options.steps) as show:
        while trainer.steps < options.steps:
            started = time.perf_counter()
            loss = _step(model, dataset.train, options)
            durations.append(time.perf_counter() - started)
            show(trainer.steps, loss)
            finished = trainer.steps == options.steps
            stopping = preemption.requested() and not finished
            if checkpoints and (stopping or finished or trainer.steps % options.checkpoint_every == 0):
                checkpoints.save({"loss": loss})
            if stopping:
                kept = "a checkpoint is saved" if checkpoints else "without --checkpoint, nothing is saved"
                progress.say(comm, f"stopping after step {trainer.steps} on a signal: {kept}")
                preemption.exit()

    waited = (trainer.waited_seconds - waited_before) / max(trainer.steps - start_step, 1)
    if options.save:
        train.save_weights(trainer, options.save)
    result = {
        "start_step": start_step,
        "steps": trainer.steps,
        "loss": loss,
        "accuracy": _accuracy(model, dataset.test),
        "ranks": comm.size,
        "stage": options.stage,
        "device": comm.device,
        "step_seconds": statistics.median(durations) if durations else None,
        "communication_wait_seconds": comm.all_reduce(waited, op="avg"),
        "peak_memory_bytes": progress.peak_memory(comm),
    }
    trainer.close()
    return result


def _step(model: mlp.Mlp, samples: data.Samples, options: Namespace) -> float:
    trainer, comm = model.trainer, model.trainer.comm
    batch = data.batch_indices(samples.length, options.seed, int(trainer.progress.samples_seen), options.batch)
    if options.reproducible:
        count, own = options.micro_batches or 4, trainer.own_micro_batches()
    else:
        count = comm.size * -(-(options.micro_batches or 1) // comm.size)
        own = list(range(comm.rank, count, comm.size))
    parts, losses = np.array_split(batch, count), np.zeros(count)
    for position, part in enumerate(own):
        loss = model.learn(*samples.read(batch[:0] if part is None else parts[part]), last=position + 1 == len(own))
        if part is not None:
            losses[part] = loss
    trainer.step()
    return float(comm.all_reduce(losses).sum() / len(batch))


def _accuracy(model: mlp.Mlp, samples: data.Samples) -> float:
    comm, correct = model.trainer.comm, 0
    chunks = [np.arange(at, min(at + _EVALUATED_AT_ONCE, samples.length)) for at in range(0, samples.length, _EVALUATED_AT_ONCE)]
    chunks += [chunks[0][:0]] * (-len(chunks) % comm.size)  # at stage 3 every rank makes every pass
    for chunk in chunks[comm.rank :: comm.size]:
        correct += model.count_correct(*samples.read(chunk))
    return float(comm.all_reduce(correct) / samples.length)
