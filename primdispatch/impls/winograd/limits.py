"""How far a tile's transforms can be trusted with given weights. Packing stores it beside them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from primdispatch.backends.numpy.guards import facts_of, largest_norm
from primdispatch.core.counting import LINE_FLOATS
from primdispatch.desc.dtypes import Array

HEADER_VALUES = LINE_FLOATS
LONGEST_RUNNING_SUM = 128  # of transformed products, whose errors grow again on the way back

# F(4,3) was measured to err by up to 100 roundings of (sum of |w|) * (the tile's largest value),
# and the bound on an output is 1,700 of them. Where the weights of all input channels are alike,
# their errors add up instead of cancelling, to 1,000 at worst.
_RATIO, _RATIO_IF_ALIKE = 16.0, 2.0
_WORST_ROUNDINGS = 2048
_FEW_CHANNELS = 8
_SAMPLED_OUTPUTS = 4


class Limits(NamedTuple):
    ratio: float  # of a tile's largest value to that of its quietest window
    floor: float  # of the sums of non-negative data: 0 if no weight is negative
    roundable: (
        float  # the largest whole source whose sums rounding makes exact; -1 if none is whole
    )

    @classmethod
    def of(cls, weights: Array, dtype: np.dtype[np.floating]) -> Limits:
        facts, roundable = facts_of(weights), -1.0
        if facts.are_whole:
            noise = _WORST_ROUNDINGS * float(np.finfo(dtype).epsneg) * largest_norm(weights)
            roundable = 0.5 / noise if noise else math.inf
        ratio = _RATIO_IF_ALIKE if _are_alike(weights) else _RATIO
        return cls(ratio, 0.0 if facts.are_non_negative else -math.inf, roundable)


def _are_alike(weights: Array) -> bool:
    """Whether each tap has mostly one sign in all the input channels."""
    if weights.shape[2] <= _FEW_CHANNELS:
        return False
    sample = weights[0, :_SAMPLED_OUTPUTS].astype(np.float32)
    return bool(np.abs(sample.sum(axis=1)).sum() > 0.75 * np.abs(sample).sum())
