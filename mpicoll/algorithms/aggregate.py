"""In-network reduction without the switches: spare ranks add up the workers' arrays.

worker 0 --.   .-- server 0 (block 0)      A worker sends its array once and receives it
worker 1 ---+-+                            once, about half of what a ring asks of it.
worker 2 --'   '-- server 1 (block 1)
"""

from mpicoll.algorithms.placement import Placement
from mpicoll.algorithms.schedule import SEND, TAKE, Schedule, Transfer, from_distribution, single

KINDS = ("all_reduce",)


def schedule(kind: str, placement: Placement, rank: int, root: int, nbytes: int) -> Schedule:
    workers, servers = placement.size, placement.servers
    if rank < workers:
        blocks = [(rank + offset) % servers for offset in range(servers)]
        transfers = [Transfer(TAKE, workers + block, block, block + 1) for block in blocks]
    else:
        block = rank - workers
        transfers = [Transfer(SEND, (block + offset) % workers, block, block + 1) for offset in range(workers)]
    phases = from_distribution(kind, [single(transfers)])
    return Schedule(servers, phases, scratch=workers / servers / 4, folds_once=True)
