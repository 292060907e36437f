"""A matmul's arrays as (n, d, h, w, c) data: images with their own weights, rows and columns."""

import math

import attrs
import numpy as np

from primdispatch.arrays.buffers import Shape
from primdispatch.desc.dtypes import Array
from primdispatch.desc.matmul import batch_order


@attrs.frozen
class Folding:
    """Each method gives a view where the strides allow one, and else a copy."""

    shape: Shape  # of the result
    order: tuple[int, ...]
    extent: Shape

    @classmethod
    def of(cls, result: Shape, weights: Shape) -> "Folding":
        own, shared = batch_order(weights)
        images, repeats = (math.prod(result[axis] for axis in axes) for axes in (own, shared))
        order = (*own, *shared, len(result) - 2, len(result) - 1)
        return cls(result, order, (images, 1, repeats, result[-2]))

    def in_order(self, array: Array) -> Array:
        """With the result's batch and rows, and its own columns."""
        if array.shape[:-1] != self.shape[:-1]:
            array = np.broadcast_to(array, (*self.shape[:-1], array.shape[-1]))
        return array.transpose(self.order)

    def dst(self, array: Array) -> Array:
        return self.in_order(array).reshape(*self.extent, array.shape[-1])

    def src(self, array: Array) -> Array:
        """A sum of no terms gets one, of zeros."""
        if array.shape[-1]:
            return self.dst(array)
        return np.broadcast_to(np.zeros((), array.dtype), (*self.extent, 1))

    def operand(self, array: Array) -> Array:
        if all(size == 1 for size in array.shape[:-1]):
            return array.reshape(1, 1, 1, 1, array.size)
        return self.dst(array)

    def write_back(self, folded: Array, result: Array) -> None:
        """If `dst` gave a copy."""
        if not np.may_share_memory(folded, result):
            target = self.in_order(result)
            target[...] = folded.reshape(target.shape)
