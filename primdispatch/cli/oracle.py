"""The definition in float64. It shares no code with the executors, nor with `normalise`."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from primdispatch.arrays.blas import blas_threads
from primdispatch.arrays.blocked import Data
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.dtypes import Array
from primdispatch.desc.post_ops import Eltwise, Sum
from primdispatch.dispatch.workload import Workload

# What a sample of the output may cost.
_MOST_PRODUCTS = 200_000_000
_MOST_VALUES = 1 << 20
_MOST_PIXELS, _FEWEST_PIXELS = 4096, 32

_erf = np.vectorize(math.erf, otypes=[float])
_ELTWISE: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "relu6": lambda x, a, b: np.clip(x, 0, 6),
    "clip": lambda x, a, b: np.clip(x, a, b),
    "linear": lambda x, a, b: a * x + b,
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "silu": lambda x, a, b: x / (1 + np.exp(-a * x)),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "gelu": lambda x, a, b: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, a, b: (
        x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "prelu": lambda x, y: np.where(x >= 0, x, x * y),
}


class Oracle:
    """Judges calls that write the workload's destination. Pixels are rows of (n, d, h, w)."""

    def __init__(self, desc: ConvDesc, attr: Attr, workload: Workload) -> None:
        self._desc, self._attr, self._workload = desc, attr, workload
        self._src = _whole(workload.src)
        self._old: tuple[Array, Array] | None = None  # as stored, and as data
        if any(isinstance(op, Sum) for op in attr.post_ops):
            self._old = (workload.stored_dst.copy(), _whole(workload.dst).copy())
        self._pixels = self._sample()
        self._expected = self._outputs(self._pixels)

    def error(self, call: Callable[[], object]) -> float:
        """Relative L2 error over the sample; NaN if any output at all is left unwritten or NaN."""
        self._workload.stored_dst[...] = self._old[0] if self._old else np.nan
        call()
        result = _whole(self._workload.dst)
        if np.isnan(result).any():
            return math.nan
        error = _relative_error(result[*self._pixels.T], self._expected)
        if self._old:
            # A sum reads the destination, so no NaN can mark it. Judge what changed least too.
            unchanged = (result == self._old[1]).sum(axis=-1, dtype=np.int32)
            if unchanged.any():
                suspects = np.argwhere(unchanged == unchanged.max())[:_FEWEST_PIXELS]
                wrong = np.abs(result[*suspects.T].astype(np.float64) - self._outputs(suspects))
                # On the sample's scale, since these few values may all be near zero.
                scale = _norm(self._expected) or 1.0
                error = max(error, _norm(wrong) / scale)
        return error

    def _sample(self) -> Array:
        """Every pixel of a small problem; of a large one, the corners and some at random."""
        desc, extent = self._desc, self._workload.dst.shape[:4]
        count = min(
            _MOST_PRODUCTS // math.prod(desc.weights.dims),
            _MOST_VALUES // max(desc.src.dims[1], desc.dst.dims[1]),
            _MOST_PIXELS,
        )
        count = max(count, _FEWEST_PIXELS)
        if math.prod(extent) <= count:
            return np.argwhere(np.ones(extent, bool))
        corners = list(itertools.product(*({0, size - 1} for size in extent)))
        return np.concatenate([corners, np.random.default_rng(0).integers(extent, size=(count, 4))])

    def _outputs(self, pixels: Array) -> Array:
        workload = self._workload
        with blas_threads(1):  # more would spin on into the timings
            x = self._sums(pixels)
        if workload.bias is not None:
            x += workload.bias
        operands = iter(workload.operands)
        with np.errstate(all="ignore"):
            for op in self._attr.post_ops:
                if isinstance(op, Eltwise):
                    x = _ELTWISE[op.name](x, op.alpha, op.beta)
                    continue
                other = self._old[1] if self._old and isinstance(op, Sum) else next(operands)
                values = np.broadcast_to(other, workload.dst.shape)[*pixels.T].astype(np.float64)
                combine = np.add if isinstance(op, Sum) else _BINARY[op.op]
                x = combine(x, op.scale * (values - op.zero_point))
        return x

    def _sums(self, pixels: Array) -> Array:
        desc, weights = self._desc, self._workload.weights()
        weights = weights.reshape(
            desc.groups,
            *weights.shape[-desc.rank - 2 : -desc.rank],
            *(1,) * (3 - desc.rank),
            *desc.kernel,
        )
        groups, oc, ic = weights.shape[:3]
        strides, dilates, padding = (
            np.array((0,) * (3 - desc.rank) + values)
            for values in (desc.strides, desc.dilates, desc.padding_l)
        )
        sums = np.zeros((groups, len(pixels), oc))
        for tap in np.ndindex(weights.shape[3:]):
            cells = pixels[:, 1:] * strides - padding + np.array(tap) * (dilates + 1)
            inside = ((cells >= 0) & (cells < self._src.shape[1:4])).all(axis=1)
            values = self._src[pixels[inside, 0], *cells[inside].T].astype(np.float64)
            matrices = weights[..., *tap].astype(np.float64).transpose(0, 2, 1)
            sums[:, inside] += values.reshape(-1, groups, ic).transpose(1, 0, 2) @ matrices
        return sums.transpose(1, 0, 2).reshape(len(pixels), groups * oc)


def _norm(values: Array) -> float:
    return math.sqrt(np.square(values).sum())  # numpy.linalg would wake BLAS


def _whole(data: Data) -> Array:
    return data[(slice(None),) * 4]


def _relative_error(result: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        wrong = _norm(result.astype(np.float64) - expected)
        return wrong / (_norm(expected) or 1.0)
