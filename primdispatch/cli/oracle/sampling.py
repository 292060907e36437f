"""Which outputs are compared with the definition."""

import itertools
import math

import numpy as np

from primdispatch.arrays.blocked import Data
from primdispatch.cli.oracle.sums import MOST_VALUES
from primdispatch.desc.conv import WindowDesc
from primdispatch.desc.dtypes import Array
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.operation import Desc

# What a sample of the result may cost. The gradient's products are ten times as dear.
_MOST_PRODUCTS = 200_000_000
_MOST_SAMPLES, FEWEST_SAMPLES = 4096, 32
ALL = (slice(None),) * 4


def whole(data: Data, rank: int) -> Array:
    """All the data, without the axes that only fill up (n, d, h, w, c)."""
    return data[ALL].squeeze(tuple(range(1, 4 - rank)))


def result_pixels(desc: Desc, src: Array, dst: Array) -> Array:
    """Rows of (image, *position)."""
    terms = math.prod(desc.weights.dims[-2 if isinstance(desc, MatmulDesc) else 0 :])
    channels = max(src.shape[-1], dst.shape[-1])
    return _sample(dst.shape[:-1], min(_MOST_PRODUCTS // max(terms, 1), MOST_VALUES // channels))


def gradient_entries(desc: WindowDesc, fine: Array, coarse: Array) -> tuple[tuple[int, ...], Array]:
    """The shape of a weights gradient, and rows of indices into it."""
    groups = desc.groups
    shape = (groups, coarse.shape[-1] // groups, fine.shape[-1] // groups, *desc.kernel)
    return shape, _sample(shape, _MOST_PRODUCTS // 10 // math.prod(coarse.shape[:-1]))


def _sample(extent: tuple[int, ...], count: int) -> Array:
    """Every index of a small extent; of a large one, the corners and some at random."""
    count = max(min(count, _MOST_SAMPLES), FEWEST_SAMPLES)
    if math.prod(extent) <= count:
        return np.argwhere(np.ones(extent, bool))
    corners = list(itertools.product(*({0, size - 1} for size in extent)))
    others = np.random.default_rng(0).integers(extent, size=(count, len(extent)))
    return np.concatenate([corners, others])
