"""Reading and writing stored tensors in logical order, whatever their tag."""

from typing import Literal

import numpy as np

from primdispatch.core.counting import ceil_div
from primdispatch.desc.dtypes import Array
from primdispatch.desc.tags import Format


def logical_view(stored: Array, layout: Format) -> Array:
    """Each logical axis in turn, followed by its inner blocks, if it has any."""
    owners = (*layout.order, *(axis for axis, _ in layout.blocks))
    return stored.transpose(sorted(range(len(owners)), key=owners.__getitem__))


def data_view(logical: Array) -> Array:
    """(n, c, *spatial) as (n, d, h, w, c)."""
    missing = (None,) * (5 - logical.ndim)
    return logical[:, :, *missing].transpose(0, 2, 3, 4, 1)


class Blocked:
    """Boxes of a tensor with a blocked tag, each copied through its covering whole blocks."""

    def __init__(self, stored: Array, layout: Format, dims: tuple[int, ...]) -> None:
        self._view, self._layout, self._dims = logical_view(stored, layout), layout, dims

    def read(self, box: tuple[slice, ...] = ()) -> Array:
        _, padded, inside = self._cover(box)
        return padded[inside]

    def write(self, box: tuple[slice, ...], values: Array) -> None:
        blocks, padded, inside = self._cover(box)
        padded[inside] = values
        blocks[...] = padded.reshape(blocks.shape)

    def _cover(self, box: tuple[slice, ...]) -> tuple[Array, Array, tuple[slice, ...]]:
        index, shape, inside = [], [], []
        for axis, size in enumerate(self._dims):
            start, stop, _ = (box[axis] if box else slice(None)).indices(size)
            block = self._layout.block_of(axis)
            first, last = start // block, ceil_div(stop, block)
            inner = [slice(None) for blocked, _ in self._layout.blocks if blocked == axis]
            index += [slice(first, last), *inner]
            shape.append((last - first) * block)
            inside.append(slice(start - first * block, stop - first * block))
        blocks = self._view[tuple(index)]
        return blocks, blocks.reshape(shape), tuple(inside)


class BlockedData:
    """A blocked source or destination, sliced like an (n, d, h, w, c) array."""

    def __init__(self, stored: Array, layout: Format, dims: tuple[int, ...]) -> None:
        self.stored = stored
        self._blocked, self._rank = Blocked(stored, layout, dims), len(dims) - 2
        self.shape = (dims[0], *(1,) * (3 - self._rank), *dims[2:], dims[1])
        self._layout, self._dims = layout, dims

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        return data_view(self._blocked.read(self._logical(box)))

    def __setitem__(self, box: tuple[slice, ...], values: Array) -> None:
        logical = values.transpose(0, 4, 1, 2, 3).squeeze(tuple(range(2, 5 - self._rank)))
        self._blocked.write(self._logical(box), logical)

    def copy(self, order: Literal["K"]) -> "BlockedData":
        return BlockedData(self.stored.copy(order), self._layout, self._dims)

    def _logical(self, box: tuple[slice, ...]) -> tuple[slice, ...]:
        return (box[0], slice(None), *box[4 - self._rank : 4])


Data = Array | BlockedData


def converted(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """The values as `dtype`. Integers saturate, round ties to even, and take NaN as 0."""
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
            return values.astype(dtype, copy=False)
        limits = np.iinfo(dtype.name)
        if values.dtype.kind in "iu":
            own = np.iinfo(values.dtype.name)
            low, high = max(limits.min, own.min), min(limits.max, own.max)
            return np.asarray(np.clip(values, low, high), dtype)
        values = values.astype(np.float32 if dtype.itemsize < 4 >= values.itemsize else np.float64)
        np.copyto(values, 0, where=np.isnan(values))
        result = np.rint(np.clip(values, limits.min, limits.max, out=values), out=values).astype(
            dtype
        )
        if dtype.itemsize == 8:  # no f64 is the greatest value of 64 bits
            result[values >= limits.max] = limits.max
        return result
