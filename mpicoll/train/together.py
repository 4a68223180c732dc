"""Work that may fail on some ranks only, turned into the same outcome on all."""

from collections.abc import Callable
from typing import TypeVar

from mpicoll.communicator import Communicator
from mpicoll.errors import Error, InputError, group_by_text

T = TypeVar("T")


def on_every_rank(
    comm: Communicator,
    work: Callable[[], T],
    raises: type[Error] = InputError,
    catches: tuple[type[Exception], ...] = (OSError,),
    heading: str = "",
) -> T:
    """Runs `work`, which must not communicate. If it fails on any rank, every rank raises."""
    results, problem = [], None
    try:
        results.append(work())
    except (raises, *catches) as error:
        problem = str(error) or type(error).__name__
    if comm.all_reduce(problem is not None, op="max"):
        problems = comm.all_gather_object(problem)
        failed = [(rank, text) for rank, text in enumerate(problems) if text]
        raise raises(heading + (problems[0] if len(set(problems)) == 1 else "; ".join(group_by_text(failed))))
    return results[0]
