from pathlib import Path

import numpy as np

import mpicoll
from mpicoll import train

comm = mpicoll.init()
inputs = [np.random.default_rng(rank).standard_normal(1_000_003, np.float32) for rank in range(comm.size)]


def sent_in(action):
    counter = Path("/sys/class/net/eth0/statistics/tx_bytes")
    comm.barrier()
    before = int(counter.read_text())
    action()
    comm.barrier()
    return int(counter.read_text()) - before


def step(trainer):
    with trainer.backward(1) as gradients:
        gradients.add("w", inputs[comm.rank])
    trainer.step()


for dtype, tolerance in (("bfloat16", 0.1), ("float16", 0.02)):
    result = comm.all_reduce(inputs[comm.rank].copy(), op="avg", compress=dtype)
    np.testing.assert_allclose(result * comm.size, sum(inputs), atol=tolerance)
    assert len(set(comm.all_gather_object(result.tobytes()))) == 1
    piece = comm.reduce_scatter(inputs[comm.rank], counts="auto", compress=dtype)
    np.testing.assert_allclose(piece, np.array_split(sum(inputs), comm.size)[comm.rank], atol=tolerance)

# Two ranks of a node cancel to 1, which bfloat16 could not have kept beside 1024.
cancelling = np.full(5000, [1025, -1024, 0, 0, 0][comm.rank], np.float32)
assert (comm.all_reduce(cancelling, compress="bfloat16") == 1).all()

plain, compressed = (train.Trainer(comm, {"w": inputs[0]}, train.SGD(), compress=dtype) for dtype in (None, "bfloat16"))
assert sent_in(lambda: step(compressed)) < 0.55 * sent_in(lambda: step(plain))
