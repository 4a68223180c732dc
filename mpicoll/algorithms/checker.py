"""Proves a set of schedules by running it on symbols in place of numbers.

A block's value is the set of ranks whose contributions it holds, as a bit mask. The proof fails if a
transfer has no partner in its round, if a contribution is counted twice, if a rank sends what it does
not have, or if a rank ends with anything but the right set.
"""

from collections.abc import Sequence
from itertools import zip_longest

from mpicoll.algorithms.schedule import ADD, SEND, Schedule, Transfer


class ScheduleError(AssertionError):
    pass


def check(kind: str, schedules: Sequence[Schedule], workers: int, root: int = 0) -> None:
    """`schedules` holds every rank's, with any servers after the workers."""
    blocks = schedules[0].blocks
    values = [[_initial(kind, rank, block, workers, root) for block in range(blocks)] for rank in range(len(schedules))]
    for number, rounds in enumerate(zip_longest(*(schedule.rounds() for schedule in schedules))):
        if None in rounds:
            raise ScheduleError(f"rank {rounds.index(None)} has only {number} rounds")
        _run_round(number, [transfers for _, transfers in rounds], values)
    for rank in range(workers):
        for block, value in enumerate(values[rank]):
            wanted = _wanted(kind, rank, block, workers, root)
            if wanted is not None and value != wanted:
                raise ScheduleError(f"rank {rank} ends with {value:b} in block {block}, not {wanted:b}")


def _initial(kind: str, rank: int, block: int, workers: int, root: int) -> int:
    holds = rank == root if kind == "broadcast" else rank == block if kind == "all_gather" else rank < workers
    return 1 << rank if holds else 0


def _wanted(kind: str, rank: int, block: int, workers: int, root: int) -> int | None:
    if kind in ("broadcast", "all_gather"):
        return 1 << (root if kind == "broadcast" else block)
    unwanted = (kind == "reduce" and rank != root) or (kind == "reduce_scatter" and rank != block)
    return None if unwanted else (1 << workers) - 1


def _run_round(number: int, transfers_of: list[list[Transfer]], values: list[list[int]]) -> None:
    # Messages between two ranks arrive in the order sent, so both ends must list them in one order.
    in_flight: dict[tuple[int, int], list[tuple[int, list[int]]]] = {}
    for rank, transfers in enumerate(transfers_of):
        for verb, peer, first, stop in transfers:
            if verb == SEND:
                carried = values[rank][first:stop]
                if peer == rank or not all(carried):
                    raise ScheduleError(f"round {number}: rank {rank} sends {peer} blocks that it cannot")
                in_flight.setdefault((rank, peer), []).append((first, carried))
    for rank, transfers in enumerate(transfers_of):
        own = values[rank]
        for verb, peer, first, stop in transfers:
            if verb == SEND:
                continue
            queue = in_flight.get((peer, rank))
            start, carried = queue.pop(0) if queue else (-1, [])
            if (start, len(carried)) != (first, stop - first):
                raise ScheduleError(f"round {number}: rank {rank} waits for blocks that {peer} does not send")
            for block, value in enumerate(carried, first):
                if verb == ADD and own[block] & value:
                    raise ScheduleError(f"round {number}: rank {rank} counts a contribution to {block} twice")
                own[block] = own[block] | value if verb == ADD else value
    for (rank, peer), queue in in_flight.items():
        if queue:
            raise ScheduleError(f"round {number}: rank {peer} does not receive what {rank} sends")
