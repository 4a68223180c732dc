"""The ring: least traffic for each rank, and a round for each rank.

node A      node B
0 -> 2  ->  1 -> 3      The order follows the placement, so the ring enters each node and
^                |      each switch once, however the launcher dealt the ranks.
+----------------+
"""

from collections.abc import Callable, Sequence

from mpicoll.algorithms.placement import Placement
from mpicoll.algorithms.schedule import SEND, TAKE, Phase, Schedule, Transfer, chain, from_distribution

KINDS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce")


def circulate(members: Sequence[int], position: int, block_of: Callable[[int], int | None]) -> list[Phase]:
    """All-gather: each member passes on the block that it took in the round before."""
    size = len(members)

    def transfers(index: int) -> list[Transfer]:
        sent, taken = block_of((position - index) % size), block_of((position - index - 1) % size)
        moves = ((SEND, members[(position + 1) % size], sent), (TAKE, members[position - 1], taken))
        return [Transfer(verb, peer, block, block + 1) for verb, peer, block in moves if block is not None]

    return [Phase(size - 1, transfers)]


def schedule(kind: str, placement: Placement, rank: int, root: int, nbytes: int) -> Schedule:
    if kind in ("broadcast", "reduce"):
        order = [member for ranks in placement.nodes_from(root) for member in ranks]
        return Schedule(1, from_distribution(kind, chain(order, order.index(rank), 0, 1)))
    phases = circulate(placement.order, placement.position[rank], placement.order.__getitem__)
    return Schedule(placement.size, from_distribution(kind, phases), scratch=1 / placement.size)
