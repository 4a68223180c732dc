"""ZeRO's step time, memory and traffic, and the cost of reproducibility. Traffic needs root.

python benchmarks/training.py [speed | memory | traffic ...]
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import harness
import peers
from hosts import Hosts
from targets import Targets

RANKS_PROGRAM = Path(__file__).resolve().with_name("training_ranks.py")
targets = Targets()


def measure(ranks, *arguments):
    return json.loads(peers.run("MPICH", ranks, RANKS_PROGRAM, *arguments).splitlines()[-1])


def speed():
    found = measure(2, "step_time")
    print(", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in found.items() if "/" not in name))
    for name, goal in (("DDP / stage 0", 1.3), ("FSDP2 / stage 3", 2)):
        targets.at_least(name, found[name], goal)
    for name, goal in (("stage 1 / stage 0", 1), ("stage 2 / stage 0", 1), ("reproducible / ordinary", 1.3)):
        targets.at_most(name, found[name], goal)
    targets.at_most(
        "reproducible all_reduce over ordinary, one node, worst size", measure(2, "reproducible_calls"), 1.25
    )


def memory():
    targets.at_most("MiB that collectives on 512 MiB add, 4 ranks", measure(4, "extra_memory") / 2**20, 16)
    for stage, whole in enumerate((16, 8, 4, 0)):
        found, formula = measure(4, "memory", stage), 50e6 * (whole + (16 - whole) / 4)
        targets.at_most(
            f"stage {stage}: peak of {found['peak'] / 1e6:.0f} MB over the formula", found["peak"] / formula, 1.15
        )
        targets.at_most(f"stage {stage}: MiB of growth in 1,000 steps", found["growth"] / 2**20, 0.5)


def traffic():
    with tempfile.TemporaryDirectory() as folder, Hosts(4, folder) as hosts:
        for stage, passes in enumerate((2, 2, 2, 3)):
            sent = json.loads(harness.run([*hosts.launcher([1] * 4), RANKS_PROGRAM, "traffic", stage]).ok().out)
            targets.at_most(f"stage {stage}: elements sent over {passes}P(N-1)/N", sent / (passes * 3 / 4), 1.05)
        across = json.loads(harness.run([*hosts.launcher([1, 1]), RANKS_PROGRAM, "reproducible_calls"]).ok().out)
        targets.at_most("reproducible all_reduce over ordinary, two hosts, worst size", across, 1.25)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "memory", "traffic"):
        globals()[name]()
    targets.exit()
