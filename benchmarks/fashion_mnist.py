"""Converts Debian's dataset-fashion-mnist (Zalando Research, MIT licence) to HDF5.

python benchmarks/fashion_mnist.py fashion.h5
"""

import gzip
import sys
from pathlib import Path

import h5py
import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_idx(name: str) -> np.ndarray:
    data = gzip.decompress((FOLDER / name).read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


if __name__ == "__main__":
    with h5py.File(sys.argv[1], "w") as file:
        for split, prefix in (("train", "train"), ("test", "t10k")):
            file[f"x_{split}"] = read_idx(f"{prefix}-images-idx3-ubyte.gz")
            file[f"y_{split}"] = read_idx(f"{prefix}-labels-idx1-ubyte.gz")
