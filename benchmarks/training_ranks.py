"""Runs under mpiexec for training.py. The first argument names the measurement."""

import itertools
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from one_node_ranks import start_gloo

import mpicoll
from mpicoll import train
from mpicoll.cli.measure import Case, interleave
from mpicoll.jobs import mlp, progress

WIDTHS, BATCH = [784, 2048, 2048, 10], 128


def resident(field="VmHWM"):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def ratios(times, pairs):
    return {f"{slow} / {fast}": float(np.median(times[slow] / times[fast])) for slow, fast in pairs} | {
        name: float(np.median(values)) for name, values in times.items()
    }


def our_step(comm, stage, parts=None, reproducible=False):
    trainer = train.Trainer(
        comm, mlp.parameters(WIDTHS, 0), train.AdamW(1e-5), stage=stage, micro_batches=parts if reproducible else None
    )
    model, passes = mlp.Mlp(trainer, 3), (parts or comm.size) // comm.size
    generator, rows = np.random.default_rng(comm.rank), BATCH // comm.size // passes
    features, labels = generator.standard_normal((rows, 784), np.float32), generator.integers(0, 10, rows)

    def step():
        for index in range(passes):
            model.learn(features, labels, index + 1 == passes)
        trainer.step()

    return step


def torch_step(comm, sharded):
    import torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    layers = [nn.Linear(*shape) for shape in itertools.pairwise(WIDTHS)]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    for module in [*layers, model] * sharded:
        fully_shard(module)
    model = model if sharded else nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    features, labels = torch.randn(BATCH // comm.size, 784), torch.randint(10, (BATCH // comm.size,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()

    return step


def step_time(comm):
    start_gloo(comm)
    progress.limit_threads(1)
    steps = {f"stage {stage}": our_step(comm, stage) for stage in range(4)}
    steps |= {"DDP": torch_step(comm, False), "FSDP2": torch_step(comm, True)}
    steps |= {"ordinary": our_step(comm, 0, 4), "reproducible": our_step(comm, 0, 4, True)}
    pairs = [
        ("DDP", "stage 0"),
        ("FSDP2", "stage 3"),
        ("stage 1", "stage 0"),
        ("stage 2", "stage 0"),
        ("reproducible", "ordinary"),
    ]
    return ratios(interleave(comm, steps, lambda: None, 0, 25), pairs)


def constant_step(trainer):
    """A forward and a backward pass that touch every weight and gradient, and hold no activations."""
    names = [parameter.name for parameter in trainer.layout]
    for name in names:
        with trainer.use(name) as (weight,):
            weight.max()
    with trainer.backward(1) as gradients:
        for name in reversed(names):
            with trainer.use(name) as (weight,):
                np.multiply(weight, 0.5, out=gradients[name])
            gradients.ready(name)
    trainer.step()


def layers(count, size):
    return {f"w{index}": train.Lazy((size,), lambda: np.ones(size, np.float32)) for index in range(count)}


def memory(comm, stage):
    idle, trainer = resident("VmRSS"), train.Trainer(comm, layers(50, 10**6), train.AdamW(), stage=int(stage))
    for _ in range(3):
        constant_step(trainer)
    peak, small = (
        resident() - idle,
        train.Trainer(comm, layers(3, 1000), train.AdamW(), stage=int(stage), bucket_bytes=4000),
    )
    for _ in range(2):  # the first thousand steps fill the flight recorder's fixed ring
        before = resident("VmRSS")
        for _ in range(1000):
            constant_step(small)
    return {"peak": comm.all_reduce(peak, op="max"), "growth": comm.all_reduce(resident("VmRSS") - before, op="max")}


def traffic(comm, stage):
    counter, trainer = (
        Path("/sys/class/net/eth0/statistics/tx_bytes"),
        train.Trainer(comm, layers(50, 10**5), train.AdamW(), stage=int(stage), bucket_bytes=400_000),
    )
    constant_step(trainer)
    comm.barrier()
    before = int(counter.read_text())
    comm.barrier()
    constant_step(trainer)
    comm.barrier()
    return comm.all_reduce(int(counter.read_text()) - before, op="max") / 4 / (50 * 10**5)


def extra_memory(world):
    """Of a communicator and every collective on 512 MiB, above the arrays."""
    x, out = np.ones(1 << 27, np.float32), np.ones(1 << 27, np.float32)
    before, comm, piece = resident(), mpicoll.init(), x.size // world.size
    comm.all_reduce(x), comm.broadcast(x), comm.reduce(x), comm.all_to_all(x, out=out)
    comm.all_gather(x[:piece], out=out), comm.reduce_scatter(x, out=out[:piece])
    return comm.all_reduce(resident() - before, op="max")


def reproducible_calls(comm):
    worst = 0
    for nbytes in (8, 64 << 10, 1 << 20, 16 << 20):
        case = Case(comm, "all_reduce", nbytes)
        times = interleave(
            comm,
            {
                "plain": partial(comm.all_reduce, case.x, reproducible=False),
                "fixed": partial(comm.all_reduce, case.x, reproducible=True),
            },
            case.fill,
            0.3,
        )
        worst = max(worst, float(np.median(times["fixed"] / times["plain"])))
    return worst


if __name__ == "__main__":
    comm = mpicoll.init()
    result = globals()[sys.argv[1]](comm, *sys.argv[2:])
    if comm.rank == 0:
        print(json.dumps(result))
