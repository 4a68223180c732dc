"""The double binary tree: a logarithmic number of rounds at nearly a ring's bandwidth.

Each tree carries half of the array between the nodes' first ranks. The second tree is the first
shifted by one, so no node has children in both. Within a node the data goes down a chain.

          4                    3
        /   \\                /   \\
       2     6              1     5
      / \\   / \\            / \\   / \\
     1   3 5   7          7   2 4   6
"""

from collections.abc import Sequence

from mpicoll.algorithms.placement import Placement
from mpicoll.algorithms.schedule import SEND, TAKE, Phase, Schedule, Transfer, chain, from_distribution, single

KINDS = ("all_reduce", "broadcast", "reduce")


def _height(vertex: int) -> int:
    return (vertex & -vertex).bit_length() - 1


def _parent(vertex: int, count: int) -> int | None:
    """Vertices are 1 to count, in order from left to right. Absent ancestors are skipped."""
    while _height(vertex) < count.bit_length() - 1:
        step = 1 << _height(vertex)
        vertex = (vertex - step) | step << 1
        if vertex <= count:
            return vertex
    return None


def _children(vertex: int, count: int) -> list[int]:
    steps = [1 << height for height in reversed(range(_height(vertex)))]
    right = [vertex + step for step in steps if vertex + step <= count]
    return [vertex - step for step in steps[:1]] + right[:1]


def _between_nodes(leaders: Sequence[int], rank: int, above: int | None) -> list[Phase]:
    """A vertex receives in the round of its height. `above` feeds both trees' tops."""
    count = len(leaders)
    levels: list[list[Transfer]] = [[] for _ in range(count.bit_length())]
    own = leaders.index(rank) if rank in leaders else None
    for block in (0, 1) if count else ():
        top = 1 << len(levels) - 1
        if rank == above:
            levels[-1].append(Transfer(SEND, leaders[(top - 1 - block) % count], block, block + 1))
        if own is None:
            continue
        vertex = (own + block) % count + 1
        parent = _parent(vertex, count)
        sender = above if parent is None else leaders[(parent - 1 - block) % count]
        if sender is not None:
            levels[_height(vertex)].append(Transfer(TAKE, sender, block, block + 1))
        for child in _children(vertex, count):
            levels[_height(child)].append(Transfer(SEND, leaders[(child - 1 - block) % count], block, block + 1))
    return [single(transfers) for transfers in reversed(levels if above is not None else levels[:-1])]


def schedule(kind: str, placement: Placement, rank: int, root: int, nbytes: int) -> Schedule:
    # On one node there is nothing to chain to, so its ranks form the trees.
    groups = placement.nodes if kind == "all_reduce" else placement.nodes_from(root)
    groups = groups if len(groups) > 1 else [[member] for member in groups[0]]
    leaders = [ranks[0] for ranks in groups]
    phases = _between_nodes(leaders, rank, None) if kind == "all_reduce" else _between_nodes(leaders[1:], rank, root)
    own = next(ranks for ranks in groups if rank in ranks)
    phases += chain(own, own.index(rank), 0, 2, within_node=True)
    phases.append(Phase(max(map(len, groups)) - len(own), lambda _: [], within_node=True))
    return Schedule(2, from_distribution(kind, phases), lanes=min(4 * len(leaders).bit_length() - 4, 32) or 4)
