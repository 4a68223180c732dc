"""The C loops against NumPy, on values that exercise their rounding."""

import numpy as np
import pytest
from reference import assert_same, reduced

from mpicoll import native, train
from mpicoll.dtypes import DTYPES

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ["sum", "prod", "avg", "min"])
def test_every_16_bit_pattern_rounds_once(comm, dtype, op):
    inputs = [
        np.random.default_rng(rank).permutation(1 << 16).astype(np.uint16).view(DTYPES[dtype])
        for rank in range(comm.size)
    ]
    expected = reduced(inputs, op)
    assert_same(comm.all_reduce(inputs[comm.rank].copy(), op=op), expected)
    for start in range(0, 2000, 7):  # too short for a vector block
        assert_same(comm.all_reduce(inputs[comm.rank][start : start + 7].copy(), op=op), expected[start : start + 7])


def test_fused_adamw_matches_the_plain_one():
    fused = np.abs(np.random.default_rng(0).standard_normal((4, 1001), np.float32))
    plain, optimizer = fused.astype(np.float64), train.AdamW(0.1)
    for arrays in (fused, plain):
        optimizer.scale_and_update(arrays[0], arrays[1], arrays[2:], 3, 0.5, optimizer.options)
    np.testing.assert_allclose(fused[[0, 2, 3]], plain[[0, 2, 3]], rtol=1e-5, atol=1e-6)


def test_sums_of_squares_have_one_order():
    values = np.random.default_rng(0).standard_normal(4096, np.float32)
    columns = np.add.accumulate(values.astype(np.float64).reshape(-1, 32) ** 2)[-1]
    assert native.sum_squares(values, 4096).tolist() == [np.add.accumulate(columns)[-1]]
