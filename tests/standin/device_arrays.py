"""Arrays that behave as CuPy's do, over host memory. An operation waits for the current stream and
for no other, and host arrays do not mix with them."""

import ctypes
from types import SimpleNamespace

import numpy as np

from standin import streams

device = SimpleNamespace(id=0)


class _Memory:
    """As in CuPy's pool, freed memory is used again once its own stream gets there. Here it is spoiled."""

    def __init__(self, array):
        self.array, self.stream, self.device = array, streams.current(), SimpleNamespace(id=device.id)

    def __del__(self):
        array = self.array

        def spoil():
            if array.flags.c_contiguous or array.flags.f_contiguous:
                ctypes.memset(array.ctypes.data, 0x7F, array.nbytes)

        spoil() if self.stream.done else self.stream.enqueue(spoil)


def _unwrap(value):
    if isinstance(value, (list, tuple)):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was given to a GPU operation")
    return value.host if isinstance(value, DeviceArray) else value


def kernel(function, launches=True):
    def call(*arguments, **keywords):
        if launches:
            streams.current().synchronize()
        with np.errstate(all="ignore"):
            result = function(*_unwrap(arguments), **{key: _unwrap(value) for key, value in keywords.items()})
        if not isinstance(result, (np.ndarray, np.generic)):
            return result
        result = np.asarray(result)
        for given in (*arguments, *keywords.values()):
            if isinstance(given, DeviceArray) and _root(result) is _root(given.host):
                return given if result is given.host else DeviceArray(result, given.memory)
        return DeviceArray(result)

    return call


def _root(array):
    return array.base if isinstance(array.base, np.ndarray) else array


class DeviceArray:
    __array_ufunc__ = None

    def __init__(self, host, memory=None):
        self.host, self.memory = host, memory or _Memory(_root(host))
        self.device = self.memory.device
        self.data = SimpleNamespace(ptr=host.ctypes.data if host.size else 0, device_id=self.device.id)
        for name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "strides", "flags"):
            setattr(self, name, getattr(host, name))

    def __array__(self, *_, **__):
        raise TypeError("a GPU array cannot become a host array without get()")

    def get(self):
        streams.current().synchronize()
        return self.host.copy()

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return DeviceArray(self.host[index if Ellipsis in index else (*index, ...)], self.memory)

    def reshape(self, *shape):
        return kernel(np.ndarray.reshape, launches=not self.flags.c_contiguous)(self, *shape)


for _name in ("view", "transpose"):
    setattr(DeviceArray, _name, kernel(getattr(np.ndarray, _name), launches=False))
for _name in ("T", "real", "imag"):
    setattr(DeviceArray, _name, property(kernel(getattr(np.ndarray, _name).__get__, launches=False)))
_OPERATORS = (
    "add sub mul truediv pow matmul or radd rsub rmul iadd isub imul itruediv lt gt eq ne neg float int setitem"
)
for _name in ("astype", "copy", "sum", "max", "argmax", *(f"__{name}__" for name in _OPERATORS.split())):
    setattr(DeviceArray, _name, kernel(getattr(np.ndarray, _name)))


def asarray(value):
    if isinstance(value, DeviceArray):
        return value
    if interface := getattr(value, "__cuda_array_interface__", None):
        return DeviceArray(
            np.asarray(SimpleNamespace(__array_interface__=interface)), SimpleNamespace(device=device, owner=value)
        )
    return DeviceArray(np.array(value))


def empty(shape, dtype="float64"):
    array = np.empty(shape, dtype)
    ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)
    return DeviceArray(array)
