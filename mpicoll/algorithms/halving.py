"""Recursive halving and doubling: a ring's traffic in a logarithmic number of rounds.

    0 <-> 1   2 <-> 3      All-gather: the distance and the range double in each round.
    0 <-----> 2            Reduce-scatter is its mirror. Ranks beyond a power of two pair up
          1 <-----> 3      with a neighbour, which stands in for them.

Small arrays use plain doubling: whole arrays are exchanged and added, in half the rounds.
"""

from collections.abc import Callable, Sequence

from mpicoll.algorithms.placement import Placement
from mpicoll.algorithms.schedule import ADD, SEND, TAKE, Phase, Schedule, Transfer, from_distribution, single

KINDS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce")
DOUBLING_BYTES = 32768


class _Pairing:
    """A power of two of *seats*. The first few seat two ranks, of which the first takes part."""

    def __init__(self, size: int, rank: int) -> None:
        self.rounds = size.bit_length() - 1
        self.pairs = size - (1 << self.rounds)
        self.paired = rank < 2 * self.pairs
        self.rests = self.paired and rank % 2 == 1
        self.seat = rank // 2 if self.paired else rank - self.pairs
        self.partner = rank ^ 1

    def first_rank(self, seat: int) -> int:
        return seat + min(seat, self.pairs)

    def with_partner(self, resting_verb: int, seated_verb: int, ranges: Sequence[tuple[int, int]]) -> list[Phase]:
        verb = resting_verb if self.rests else seated_verb
        transfers = [Transfer(verb, self.partner, first, stop) for first, stop in ranges if first < stop]
        return [single(transfers if self.paired else [])] if self.pairs else []


def double(rounds: int, seat: int, rank_at: Callable[[int], int], start_of: Callable[[int], int]) -> list[Phase]:
    """All-gather among 2**rounds seats, of which seat s begins with blocks from start_of(s)."""
    phases = []
    for width in (1 << index for index in range(rounds)):
        own, theirs, peer = seat // width * width, (seat ^ width) // width * width, rank_at(seat ^ width)
        sent = Transfer(SEND, peer, start_of(own), start_of(own + width))
        phases.append(single([sent, Transfer(TAKE, peer, start_of(theirs), start_of(theirs + width))]))
    return phases


def doubling(size: int, rank: int) -> Schedule:
    """The small all-reduce, which is also the pattern in which the nodes agree on every call."""
    pairing = _Pairing(size, rank)
    phases = pairing.with_partner(SEND, ADD, [(0, 1)])
    for index in range(pairing.rounds):
        peer = pairing.first_rank(pairing.seat ^ 1 << index)
        phases.append(single([] if pairing.rests else [Transfer(SEND, peer, 0, 1), Transfer(ADD, peer, 0, 1)]))
    return Schedule(1, phases + pairing.with_partner(TAKE, SEND, [(0, 1)]))


def _binomial(size: int, rank: int, root: int) -> list[Phase]:
    """Broadcast: the number of ranks that hold the array doubles in each round."""
    phases, own = [], (rank - root) % size
    for width in (1 << index for index in reversed(range((size - 1).bit_length()))):
        verb, peer = (TAKE, own - width) if own & width else (SEND, own + width)
        active = own % width == 0 and peer < size
        phases.append(single([Transfer(verb, (peer + root) % size, 0, 1)] if active else []))
    return phases


def schedule(kind: str, placement: Placement, rank: int, root: int, nbytes: int) -> Schedule:
    size = placement.size
    if kind in ("broadcast", "reduce"):
        return Schedule(1, from_distribution(kind, _binomial(size, rank, root)))
    if kind == "all_reduce" and nbytes <= DOUBLING_BYTES:
        return doubling(size, rank)
    pairing = _Pairing(size, rank)
    if kind == "all_reduce":
        blocks, start_of, before = 1 << pairing.rounds, int, []
        others = [(0, blocks)]
    else:
        blocks, start_of, resting = size, pairing.first_rank, rank | 1  # type: ignore[assignment]
        before = pairing.with_partner(SEND, TAKE, [(resting, resting + 1)])
        others = [(0, resting), (resting + 1, size)]
    middle = double(pairing.rounds, pairing.seat, pairing.first_rank, start_of)
    middle = [single([]) for _ in middle] if pairing.rests else middle
    return Schedule(blocks, from_distribution(kind, before + middle + pairing.with_partner(TAKE, SEND, others)))
