"""From a descriptor's weights to those that an implementation packs."""

import functools
import math

import attrs
import numpy as np

from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import Packing


@attrs.frozen
class Prepared:
    """A packing that takes the weights as the descriptor has them, with six axes."""

    inner: Packing
    swapped: bool  # inputs come before outputs: a matmul's (K, N), or in the gradient of the data
    zero_points: tuple[int, ...]

    @classmethod
    def of(cls, p: Problem, inner: Packing) -> "Prepared":
        return cls(
            inner, p.kind == "matmul" or p.prop_kind == "backward_data", p.weights_zero_points
        )

    @property
    def dtype(self) -> str:
        return self.inner.dtype

    @property
    def size(self) -> int:
        return self.inner.size

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        groups, oc, ic, *kernel = self.inner.shape
        return (groups, *((ic, oc) if self.swapped else (oc, ic)), *kernel)

    def for_executor(self, weights: Array) -> Array:
        """As (g, oc, ic, kd, kh, kw), less their zero points."""
        if weights.size != math.prod(self.shape):  # a matmul with no terms or no result
            weights = np.zeros(self.shape, weights.dtype)
        weights = weights.reshape(self.shape)
        if self.swapped:
            weights = weights.swapaxes(1, 2)
        if not self.zero_points:
            return weights
        per_group = min(len(self.zero_points), weights.shape[1])
        return weights - np.array(self.zero_points, np.int16).reshape(-1, per_group, 1, 1, 1, 1)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        with np.errstate(all="ignore"):
            self.inner.pack(self.for_executor(weights), packed, threads)
