"""Random data for a problem, and calls that run an entry on it as a user's program would."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from primdispatch.arrays import buffers
from primdispatch.arrays.blocked import Blocked, BlockedData, Data, data_view, logical_view
from primdispatch.arrays.executor import weights_shape
from primdispatch.core.problem import Layout, Problem
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.dtypes import FLOATS, NUMPY_DTYPES, Array
from primdispatch.desc.memory import MemoryDesc, format_of
from primdispatch.desc.post_ops import Binary, broadcast_shape
from primdispatch.desc.tags import Format, parse_tag
from primdispatch.dispatch import walk
from primdispatch.dispatch.bands import DEFAULT_MAX_SCRATCH
from primdispatch.dispatch.timing import Contender

_CHUNK = 1 << 16


def memory_needed(
    desc: ConvDesc, attr: Attr, p: Problem, candidates: Sequence[walk.Candidate]
) -> int:
    """For the data, and for the packed weights of all these candidates at once."""
    tensors = (*_data_descs(desc, p), _weights_desc(desc), *_operand_descs(desc, attr, p))
    packings = [candidate.conf.packing for candidate in candidates if candidate.conf]
    packed = sum(packing.size * NUMPY_DTYPES[packing.dtype].itemsize for packing in packings)
    return sum(tensor.nbytes for tensor in tensors) + packed + DEFAULT_MAX_SCRATCH


class Workload:
    """The same values on every run. Data and operands are indexed (n, d, h, w, c)."""

    def __init__(self, desc: ConvDesc, attr: Attr, p: Problem) -> None:
        self._attr, self._problem = attr, p
        self._random = np.random.default_rng(0)
        src, dst = _data_descs(desc, p)
        self._weights_desc = _weights_desc(desc)
        # Sums come out near 1, where activations bend and no float type overflows.
        self._stored_weights = self._stored(self._weights_desc, 3 / math.sqrt(p.ic * p.taps))
        self.src = _data(src, self._stored(src, strided=bool(p.src.layout and not p.src.dense_as)))
        self.stored_dst = self._stored(dst)
        self.dst = _data(dst, self.stored_dst)
        self.bias = None
        if desc.bias:
            values = self._stored(MemoryDesc(desc.bias.dims, desc.bias.dtype, "x"))
            self.bias = values.astype(p.arithmetic.dtype)
        self.operands = [self._operand(operand) for operand in _operand_descs(desc, attr, p)]

    def weights(self) -> Array:
        """As (g, oc, ic, kd, kh, kw)."""
        desc, stored = self._weights_desc, self._stored_weights
        layout = _format(desc)
        if layout.blocks:
            return Blocked(stored, layout, desc.dims).read().reshape(weights_shape(self._problem))
        return logical_view(stored, layout).reshape(weights_shape(self._problem))

    def contender(self, candidate: walk.Candidate) -> Contender:
        """Compile the candidate, and pack its weights unless each call has to."""
        assert candidate.conf
        assert candidate.seconds is not None
        return Contender(self._call(candidate), candidate.seconds, not candidate.conf.blas_threads)

    def _call(self, candidate: walk.Candidate) -> Callable[[], None]:
        execution = walk.execution_of(candidate, self._problem, self._attr)
        src, bias, dst, operands = self.src, self.bias, self.dst, self.operands
        if self._problem.packs_each_call:
            return lambda: execution.run_unpacked(src, self.weights(), bias, dst, operands)
        packed = execution.pack(self.weights())
        shortcut = execution.shortcut(packed, bias, lambda data: data)
        if not shortcut or isinstance(src, BlockedData) or isinstance(dst, BlockedData):
            return lambda: execution.run(src, packed, bias, dst, operands)
        return functools.partial(shortcut, src, dst)

    def _operand(self, desc: MemoryDesc) -> Array:
        """Away from zero, since it may be a divisor."""
        stored = self._stored(desc, 1.0, gap=0.5 if desc.dtype in FLOATS else 1.0)
        return data_view(logical_view(stored, _format(desc)))

    def _stored(
        self, desc: MemoryDesc, scale: float = 1.0, gap: float = 0.0, strided: bool = False
    ) -> Array:
        *outer, inner = _format(desc).stored_shape(desc.dims)
        array = buffers.aligned_empty((*outer, inner + strided), NUMPY_DTYPES[desc.dtype])
        flat, lowest = array.reshape(-1), 0 if array.dtype.kind == "u" else -scale
        for start in range(0, flat.size, _CHUNK):
            values = self._random.uniform(lowest, scale, min(_CHUNK, flat.size - start))
            flat[start : start + _CHUNK] = values + np.copysign(gap, values) if gap else values
        return array[..., :inner]


def _format(desc: MemoryDesc) -> Format:
    return format_of(desc) or parse_tag("abx", len(desc.dims))


def _data_descs(desc: ConvDesc, p: Problem) -> tuple[MemoryDesc, MemoryDesc]:
    return (
        MemoryDesc(desc.src.dims, desc.src.dtype, p.src.tag),
        MemoryDesc(desc.dst.dims, desc.dst.dtype, p.dst.tag),
    )


def _weights_desc(desc: ConvDesc) -> MemoryDesc:
    weights = desc.weights
    return weights if format_of(weights) else MemoryDesc(weights.dims, weights.dtype, "abx")


def _operand_descs(desc: ConvDesc, attr: Attr, p: Problem) -> list[MemoryDesc]:
    dims, tag = desc.dst.dims, "abx" if p.dst.layout is Layout.CHANNELS_FIRST else "axb"
    return [
        MemoryDesc(
            dims if op.shape is None else broadcast_shape("post_ops", op.shape, dims),
            op.dtype or p.arithmetic.name,
            tag,
        )
        for op in attr.post_ops
        if isinstance(op, Binary)
    ]


def _data(desc: MemoryDesc, stored: Array) -> Data:
    layout = _format(desc)
    if layout.blocks:
        return BlockedData(stored, layout, desc.dims)
    return data_view(logical_view(stored, layout))
