"""From a descriptor's weights to those that an implementation packs."""

from __future__ import annotations

import functools
from typing import TypeVar

import attrs
import numpy as np

from primdispatch.core.strides import Shape
from primdispatch.core.view import View
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import Packing

Weights = TypeVar("Weights", Array, View)


@attrs.frozen
class Prepared:
    """A packing that takes the weights as the descriptor has them, with six axes."""

    inner: Packing
    swapped: bool  # inputs come before outputs: a matmul's (K, N), or in the gradient of the data
    zero_points: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.inner.dtype

    @property
    def size(self) -> int:
        return self.inner.size

    @functools.cached_property
    def shape(self) -> Shape:
        groups, oc, ic, *kernel = self.inner.shape
        return (groups, *((ic, oc) if self.swapped else (oc, ic)), *kernel)

    def in_order(self, weights: Weights) -> Weights:
        """Weights of `shape` as (g, oc, ic, kd, kh, kw)."""
        return weights.swapaxes(1, 2) if self.swapped else weights

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        if not weights.size:  # a matmul with no terms or no result
            weights = np.zeros(self.shape, weights.dtype)
        weights = self.in_order(weights.reshape(self.shape))
        if self.zero_points:
            per_group = min(len(self.zero_points), weights.shape[1])
            points = np.array(self.zero_points, np.int16)
            weights = weights - points.reshape(-1, per_group, 1, 1, 1, 1)
        with np.errstate(all="ignore"):
            self.inner.pack(weights, packed, threads)
