"""Every rank sends each block straight to its owner, which adds them up once, in rank order.

    0 --.
    1 ---+--> owner of the block --> everyone
    2 --'

This is the order that shared memory uses too, so it serves `reproducible=True` across nodes.
"""

from mpicoll.algorithms.placement import Placement
from mpicoll.algorithms.schedule import SEND, TAKE, Schedule, Transfer, from_distribution, mirror, single

KINDS = ("all_reduce", "reduce_scatter", "reduce")


def schedule(kind: str, placement: Placement, rank: int, root: int, nbytes: int) -> Schedule:
    size = placement.size
    peers = [(rank + offset) % size for offset in range(1, size)]
    sent = [Transfer(SEND, peer, rank, rank + 1) for peer in peers]
    taken = [Transfer(TAKE, peer, peer, peer + 1) for peer in peers]
    gather = [single(sent + taken)]
    if kind == "reduce":
        phases = [*mirror(gather), single(taken if rank == root else [Transfer(SEND, root, rank, rank + 1)])]
    else:
        phases = from_distribution(kind, gather)
    return Schedule(size, phases, folds_once=True)
