"""The errors that mpicoll raises, and the wording that they share."""

import logging
from collections.abc import Iterable

log = logging.getLogger("mpicoll")


class Error(Exception):
    """The base of mpicoll's errors."""


class MismatchError(Error):
    """The ranks made different calls. No array has changed, and the communicator still works."""


class CollectiveTimeout(Error):
    """A rank was still missing at the deadline. The communicator is broken."""


class RankLostError(Error):
    """A rank that the call needs has left or died. The communicator is broken."""


class LaunchError(Error):
    """The job was started in a way that cannot work."""


class InputError(Error, ValueError):
    """A file, flag or setting cannot be used."""


class CheckpointError(Error):
    """A checkpoint could not be written or read. Earlier checkpoints are untouched."""


class TrainingError(Error):
    """Training cannot go on: gradients keep overflowing, or replicas have drifted apart."""


def runs_of(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last number of each run of consecutive numbers."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1] = (runs[-1][0], number)
        else:
            runs.append((number, number))
    return runs


def name_ranges(numbers: Iterable[int], most: int = 8) -> str:
    """'0-3, 7', cut short after `most` ranges."""
    runs = runs_of(sorted(set(numbers)))
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    hidden = sum(last - first + 1 for first, last in runs[most:])
    return f"{text} and {hidden} more" if hidden else text


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3' or 'ranks 0-2, 5'."""
    distinct = set(ranks)
    return f"rank{'' if len(distinct) == 1 else 's'} {name_ranges(distinct)}"


def group_by_text(texts: Iterable[tuple[int, str]], most: int = 6) -> list[str]:
    """One line for each distinct text, rarest first, that names the ranks it belongs to."""
    ranks_of: dict[str, list[int]] = {}
    for rank, text in texts:
        ranks_of.setdefault(text, []).append(rank)
    groups = sorted(ranks_of.items(), key=lambda item: (len(item[1]), item[1]))
    if len(groups) <= most:
        return [f"{name_ranks(ranks)}: {text}" for text, ranks in groups]
    lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in [*groups[: most - 2], groups[-1]]]
    rest = groups[most - 2 : -1]
    return [*lines, f"{name_ranks(rank for _, ranks in rest for rank in ranks)}: {len(rest)} other variations"]
