"""Aligned memory, and the scratch that is kept between calls."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.core.problem import Layout
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array

Shape = tuple[int, ...]

# Fresh memory costs a page fault per 4 KiB, more than many a layer's arithmetic.
MAX_IDLE_BYTES = 62 << 20
_idle: list[Array] = []  # `pop` and `append` are atomic, so there is no lock for `fork` to strand

# In NumPy's C ABI the data pointer comes right after the object header.
DATA_POINTER_OFFSET = object.__basicsize__


def address(array: Array) -> int:
    """`array.ctypes.data`, at a fifth of its cost."""
    return ctypes.c_size_t.from_address(id(array) + DATA_POINTER_OFFSET).value


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Starts on a cache line, so that vectors do not straddle two."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    except MemoryError:  # NumPy's own message would show the shape of the bytes
        raise MemoryError(
            f"no memory for a {dtype} array of shape {shape}: {nbytes / 2**30:,.2f} GiB"
        ) from None
    return np.ndarray(shape, dtype, raw, -address(raw) % CACHE_LINE)


def borrow(nbytes: int) -> Array:
    """At least this many bytes, for the caller alone until it calls `give_back`."""
    try:
        buffer = _idle.pop()
        if buffer.size >= nbytes:
            return buffer
    except IndexError:
        pass
    return aligned_empty((round_up(nbytes + 1, 1 << 16),), np.dtype(np.uint8))


def give_back(buffer: Array) -> None:
    if buffer.size + (sum(idle.size for idle in _idle[:]) if _idle else 0) <= MAX_IDLE_BYTES:
        _idle.append(buffer)


def carved_bytes(shapes: Iterable[Shape], itemsize: int) -> int:
    return sum(round_up(math.prod(shape) * itemsize, CACHE_LINE) for shape in shapes)


def carve(scratch: Array, shapes: Iterable[Shape], dtype: np.dtype[Any]) -> list[Array]:
    """Aligned arrays of these shapes, one after another in `scratch`."""
    arrays, offset = [], 0
    for shape in shapes:
        arrays.append(np.ndarray(shape, dtype, scratch, offset))
        offset += round_up(arrays[-1].nbytes, CACHE_LINE)
    return arrays


def shaped(buffer: Array, shape: Shape) -> Array:
    """The start of a flat buffer."""
    return buffer[: math.prod(shape)].reshape(shape)


def as_data(memory: Array, shape: Shape, layout: Layout | None, dtype: str) -> Array:
    """The start of these bytes as dense (n, d, h, w, c) data."""
    if layout is not Layout.CHANNELS_FIRST:
        return np.ndarray(shape, NUMPY_DTYPES[dtype], memory)
    planes = np.ndarray((shape[0], shape[4], *shape[1:4]), NUMPY_DTYPES[dtype], memory)
    return planes.transpose(0, 2, 3, 4, 1)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
