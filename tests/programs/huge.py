import numpy as np

import mpicoll

comm = mpicoll.init()
x = np.full(2**31 + 5, comm.rank + 1, np.int8)
for algorithm, expected in (("auto", 3), ("ring", 6)):
    comm.all_reduce(x, algorithm=algorithm)
    assert x.min() == x.max() == expected
x[-1] = comm.rank + 10
assert comm.broadcast(x, root=1)[-1] == 11
