"""What every job needs around its loop: threads, progress, and its closing figures."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mpicoll

_SECONDS_BETWEEN_LINES = 5.0


def own_cores(comm: mpicoll.Communicator) -> int:
    """Collective. This rank's cores, less the parts of them that its neighbours may also use."""
    cores = os.sched_getaffinity(0)
    node = comm.split(comm.node)
    assert node is not None
    with node:
        everyone = node.all_gather_object(cores)
    return max(int(sum(1 / sum(core in theirs for theirs in everyone) for core in cores) + 1e-6), 1)


def limit_threads(most: int) -> None:
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(most, library.num_threads))


def say(comm: mpicoll.Communicator, text: str) -> None:
    """On standard error, which leaves standard output to the result."""
    if comm.rank == 0:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def showing(comm: mpicoll.Communicator, first: int, last: int) -> Iterator[Callable[[int, float], None]]:
    """Gives a function to call with each step and its loss: a bar on a terminal, and lines in a log."""
    # Under mpiexec -n a rank writes to a pipe, so the command passes on whether it has a terminal.
    if comm.rank == 0 and (sys.stderr.isatty() or os.environ.get("TTY_COMPATIBLE") == "1"):
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        console = Console(stderr=True, force_terminal=True)
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
            task = bar.add_task("training", total=last, completed=first)
            yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4f}")
        return
    shown = -_SECONDS_BETWEEN_LINES

    def line(step: int, loss: float) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES or step == last or step % max(last // 10, 1) == 0:
            shown = time.monotonic()
            say(comm, f"step {step}/{last}  loss {loss:.4f}")

    yield line


def peak_memory(comm: mpicoll.Communicator) -> list[Any]:
    """Collective. Each rank's peak resident bytes."""
    return list(comm.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024).tolist())
