"""Classification data from an HDF5, .npz or text file."""

import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import InputError

Array = np.ndarray[Any, Any]

IN_MEMORY_BYTES = 256 << 20  # a larger HDF5 dataset is read a batch at a time
LARGEST_TEXT = 1 << 30
MOST_CLASSES = 100_000
CONTEXT = 12  # bytes from which the next is predicted
_MOST_HELD_OUT = 10_000
_PAIRS = (
    ("x", "y"),
    ("images", "labels"),
    ("features", "labels"),
    ("data", "labels"),
    ("data", "target"),
    ("image", "label"),
)
_DAMAGE = (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Samples(NamedTuple):
    length: int
    read: Callable[[Array], tuple[Array, Array]]  # float32 features and class numbers, for some indices


class Data(NamedTuple):
    description: str
    features: int
    classes: int
    train: Samples
    test: Samples


def batch_indices(length: int, seed: int, position: int, count: int) -> Array:
    """The next samples after `position` have been seen: one shuffle after another, set by the seed alone."""
    epochs = range(position // length, (position + count - 1) // length + 1)
    orders = [_shuffle(length, seed, epoch) for epoch in epochs]
    return (orders[0] if len(orders) == 1 else np.concatenate(orders))[position % length :][:count]


@lru_cache(2)
def _shuffle(length: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(length)


def load(path: Path | None) -> Data:
    if path is None:
        return _from_text("Python's documentation", documentation().encode())
    try:
        with path.open("rb") as file:
            head = file.read(8)
        if not head:
            raise InputError(f"{path} is empty")
        if head.startswith(b"PK") or path.suffix.lower() == ".npz":
            if not zipfile.is_zipfile(path):
                raise InputError(f"{path} is truncated, or is not an .npz file")
            return _from_arrays(path, np.load(path, allow_pickle=False))
        if head.startswith(b"\x89HDF") or path.suffix.lower() in (".h5", ".hdf5", ".hdf", ".mat"):
            return _from_arrays(path, _datasets(path))
        return _from_text(str(path), read_text(path))
    except InputError:
        raise
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        raise InputError(f"cannot read {path}: {reason}") from None


def documentation() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> bytes:
    """UTF-8 with plain line ends, however it was saved."""
    if path.stat().st_size > LARGEST_TEXT:
        raise InputError(f"{path} is larger than {LARGEST_TEXT >> 30} GiB, the limit for a text file")
    text = path.read_bytes()
    if text[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = text.decode("utf-16").encode()
    if b"\0" in text or text.startswith((b"\x93NUMPY", b"\x1f\x8b")):
        raise InputError(f"{path} is not an HDF5, .npz or text file")
    try:
        text.decode()
    except UnicodeDecodeError:
        text = text.decode("cp1252", errors="replace").encode()
    return text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _from_text(name: str, text: bytes) -> Data:
    if len(text) < CONTEXT + 20:
        raise InputError(f"{name} has {len(text)} bytes, too few to predict the next from {CONTEXT}")
    alphabet = bytes(value for value in range(256) if value in text)
    codes = np.frombuffer(text.translate(bytes.maketrans(alphabet, bytes(range(len(alphabet))))), np.uint8)
    one_hot, total = np.eye(len(alphabet), dtype=np.float32), len(text) - CONTEXT
    held_out = min(total // 10, _MOST_HELD_OUT)

    def part(first: int, length: int) -> Samples:
        def read(indices: Array) -> tuple[Array, Array]:
            windows = codes[(first + indices)[:, None] + np.arange(CONTEXT + 1)]
            features = one_hot[windows[:, :-1]].reshape(len(indices), CONTEXT * len(alphabet))
            return features, windows[:, -1].astype(np.int64)

        return Samples(length, read)

    parts = part(0, total - held_out), part(total - held_out, held_out)
    return Data(f"next-byte prediction on {name}", CONTEXT * len(alphabet), len(alphabet), *parts)


def _datasets(path: Path) -> dict[str, Any]:
    import h5py

    file = h5py.File(path, "r", locking=False)
    names: list[str] = []
    file.visit(names.append)
    return {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}


def _find_pair(names: Mapping[str, str], splits: tuple[str, ...]) -> tuple[str, str] | None:
    for split in splits:
        for form in ("{name}_{split}", "{split}_{name}", "{split}_set_{name}") if split else ("{name}",):
            for pair in _PAIRS:
                features, labels = (form.format(name=name, split=split) for name in pair)
                if features in names and labels in names:
                    return names[features], names[labels]
    return None


def _labels(path: Path, name: str, stored: Any) -> Array:
    labels = np.asarray(stored[()])
    labels = labels.reshape(-1) if labels.ndim == 2 and 1 in labels.shape else labels
    if labels.dtype.kind in "OSU" and labels.ndim == 1:
        return np.array([(x.decode(errors="replace") if isinstance(x, bytes) else str(x)).strip() for x in labels])
    if (
        labels.dtype.kind in "biuf"
        and labels.ndim == 2
        and ((labels == 0) | (labels == 1)).all()
        and (labels.sum(axis=1) == 1).all()
    ):
        return np.asarray(labels.argmax(axis=1))
    if (
        labels.dtype.kind in "biuf"
        and labels.ndim == 1
        and np.isfinite(labels).all()
        and (labels == np.round(labels)).all()
    ):
        return labels.astype(np.int64)
    raise InputError(
        f"{path}: {name} ({labels.dtype} {labels.shape}) must hold classes: whole numbers, one-hot rows or strings"
    )


class _Features:
    """Rows of a dataset as flat float32."""

    def __init__(self, path: Path, name: str, stored: Any, labels: Array) -> None:
        self.where = f"{path}: {name}"
        if stored.dtype.kind not in "biufc" or not stored.shape or not stored.size:
            raise InputError(f"{self.where} ({stored.dtype} {stored.shape}) must hold numbers, a row for each sample")
        if len(stored) != len(labels):
            raise InputError(f"{self.where} has {len(stored)} samples, but there are {len(labels)} labels for it")
        self.stored = stored[()] if stored.size * stored.dtype.itemsize <= IN_MEMORY_BYTES else stored
        self.width = stored.size // len(stored) * (2 if stored.dtype.kind == "c" else 1)
        if isinstance(self.stored, np.ndarray) and stored.dtype.kind in "fc":
            self._check_finite(self.stored, np.arange(len(stored)))

    def _check_finite(self, rows: Array, indices: Array) -> None:
        if not (finite := np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))).all():
            raise InputError(f"{self.where} has NaN or infinity in sample {indices[finite.argmin()]}")

    def read(self, indices: Array) -> Array:
        if isinstance(self.stored, np.ndarray):
            rows = self.stored[indices]
        else:
            rows = np.empty((len(indices), *self.stored.shape[1:]), self.stored.dtype)
            try:
                for row, index in enumerate(indices):
                    rows[row] = self.stored[index]
            except OSError as error:
                raise InputError(f"{self.where} is damaged ({error})") from None
            self._check_finite(rows, indices)
        rows = np.stack([rows.real, rows.imag], axis=-1) if rows.dtype.kind == "c" else rows
        return np.asarray(rows.reshape(len(indices), self.width), np.float32)


def _from_arrays(path: Path, stored: Mapping[str, Any]) -> Data:
    names = {name.lower().replace("/", "_").replace("-", "_"): name for name in stored}
    train, test = (
        _find_pair(names, ("train", "training", "")),
        _find_pair(names, ("test", "val", "valid", "validation")),
    )
    if train is None:
        held = ", ".join(f"{name} {stored[name].shape}" for name in list(stored)[:20]) or "nothing"
        raise InputError(f"{path} has no x/y, x_train/y_train or images/labels. It holds {held}")
    if test is None and (alone := [name for key, name in names.items() if key in ("x_test", "test_x", "test_images")]):
        raise InputError(
            f"{path}: {alone[0]} has no labels beside it. Add them, or remove it to hold out part of the training set"
        )
    pairs = [pair for pair in (train, test) if pair]
    labels = [_labels(path, name, stored[name]) for _, name in pairs]
    features = [_Features(path, name, stored[name], own) for (name, _), own in zip(pairs, labels)]
    if features[-1].width != features[0].width:
        raise InputError(
            f"{features[-1].where} has {features[-1].width} features, but {train[0]} has {features[0].width}"
        )
    classes = np.unique(np.concatenate(labels))
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"{path}: {train[1]} has {len(classes)} distinct labels, and a classifier needs 2 to {MOST_CLASSES}"
        )
    if not np.isin(labels[-1].astype(classes.dtype), labels[0].astype(classes.dtype)).any():
        raise InputError(f"{path}: {pairs[-1][1]} and {train[1]} have no label in common")

    rows = [np.arange(len(own)) for own in labels]
    if test is None:
        order = np.random.default_rng(0).permutation(len(rows[0]))
        held_out = min(max(len(order) // 10, 1), _MOST_HELD_OUT)
        rows, features, labels = [np.sort(order[held_out:]), np.sort(order[:held_out])], features * 2, labels * 2
    probes = min(max((8 << 20) // features[0].width, 16), 2048)
    sample = features[0].read(rows[0][:: max(len(rows[0]) // probes, 1)][:probes]).astype(np.float64)
    # A table's columns have units of their own. An image's pixels share one.
    axis = 0 if features[0].stored.ndim <= 2 and features[0].stored.dtype != np.uint8 else None
    mean, spread = sample.mean(axis=axis).astype(np.float32), sample.std(axis=axis)
    scale = (1 / np.where(spread > 0, spread, 1)).astype(np.float32)

    def part(own_rows: Array, source: _Features, own_labels: Array) -> Samples:
        numbers = np.searchsorted(classes, own_labels.astype(classes.dtype))
        return Samples(len(own_rows), lambda at: ((source.read(own_rows[at]) - mean) * scale, numbers[own_rows[at]]))

    return Data(f"{path} ({train[0]}, {train[1]})", features[0].width, len(classes), *map(part, rows, features, labels))
