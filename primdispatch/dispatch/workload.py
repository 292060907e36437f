"""Random data for a problem, and calls that run an entry on it as a user's program would."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from primdispatch.arrays import buffers
from primdispatch.arrays.blocked import Blocked, BlockedData, Data, data_view, logical_view
from primdispatch.arrays.direct import bias_gradient
from primdispatch.arrays.folding import Folding
from primdispatch.core.problem import Layout, Problem
from primdispatch.core.types import BYTE_RANGES
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import FORWARD
from primdispatch.desc.dtypes import FLOATS, NUMPY_DTYPES, Array
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.memory import MemoryDesc, format_of
from primdispatch.desc.operation import Desc, data_of, is_reversed
from primdispatch.desc.post_ops import Binary, broadcast_shape
from primdispatch.desc.tags import Format, parse_tag
from primdispatch.dispatch import walk
from primdispatch.dispatch.bands import DEFAULT_MAX_SCRATCH
from primdispatch.dispatch.timing import Contender

_CHUNK = 1 << 16


def memory_needed(desc: Desc, attr: Attr, p: Problem, candidates: Sequence[walk.Candidate]) -> int:
    """For the data, and for the packed weights of all these candidates at once."""
    tensors = (*_data_descs(desc, p), _plain(desc.weights), *_operand_descs(desc, attr, p))
    packings = [candidate.conf.packing for candidate in candidates if candidate.conf]
    packed = sum(packing.size * NUMPY_DTYPES[packing.dtype].itemsize for packing in packings)
    return sum(tensor.nbytes for tensor in tensors) + packed + DEFAULT_MAX_SCRATCH


class Workload:
    """The same values on every run. Data and operands are indexed (n, d, h, w, c).

    `src` and `dst` are the computation's (`data_of`), and a matmul's are folded. The gradient of
    the weights reads both, and each run leaves its results in `gradient` and `diff_bias`.
    """

    def __init__(self, desc: Desc, attr: Attr, p: Problem) -> None:
        self._desc, self._attr, self._problem = desc, attr, p
        self._random = np.random.default_rng(0)
        src, dst = _data_descs(desc, p)
        self._weights_desc = _plain(desc.weights)
        # Sums come out near 1, where activations bend and no float type overflows.
        self.stored_weights = self._stored(self._weights_desc, 3 / math.sqrt(p.ic * p.taps))
        self.stored_dst = self._stored(dst)
        self.gradient: Array | None = None
        self.diff_bias: Array | None = None
        self._copies: list[Callable[[], object]] = []  # that each call of a matmul pays for
        self.src: Data
        self.dst: Data
        as_operand: Callable[[Array], Array]
        if isinstance(desc, MatmulDesc):
            folding = Folding.of(dst.dims, desc.weights.dims)
            a, result = _logical(src, self._stored(src)), _logical(dst, self.stored_dst)
            self.src, as_operand = folding.src(a), folding.operand
            self.dst = self.stored_dst = folding.dst(result)
            if not np.may_share_memory(self.src, a):
                self._copies.append(functools.partial(folding.src, a))
            if not np.may_share_memory(self.stored_dst, result):
                self._copies.append(lambda: folding.write_back(folding.dst(result), result))
        else:
            is_strided = bool(p.src.layout and not p.src.dense_as)
            self.src, as_operand = _data(src, self._stored(src, strided=is_strided)), data_view
            self.dst = _data(dst, self.stored_dst)
        self.bias = None
        if desc.bias and p.prop_kind in FORWARD:
            values = self._stored(MemoryDesc(desc.bias.dims, desc.bias.dtype, "abx"))
            self.bias = values if values.ndim == 1 else as_operand(values)
        self.operands = [  # away from zero, since one may be a divisor
            as_operand(_logical(operand, self._stored(operand, gap=0.5)))
            for operand in _operand_descs(desc, attr, p)
        ]

    def weights(self) -> Array:
        """In the descriptor's logical order, with their zero points still in."""
        return _logical(self._weights_desc, self.stored_weights)

    def contender(self, candidate: walk.Candidate) -> Contender:
        """Compile the candidate, and pack its weights unless each call has to."""
        assert candidate.conf
        assert candidate.seconds is not None
        calls = [*self._copies, self._call(candidate)]
        call = (lambda: [each() for each in calls]) if self._copies else calls[0]
        return Contender(call, candidate.seconds, not candidate.conf.blas_threads)

    def _call(self, candidate: walk.Candidate) -> Callable[[], None]:
        execution = walk.execution_of(candidate, self._problem, self._attr)
        src, bias, dst, operands = self.src, self.bias, self.dst, self.operands
        if self._problem.reads_only:
            return functools.partial(self._gradients, execution.weights_gradient)
        if self._problem.packs_each_call:
            return lambda: execution.run_unpacked(src, self.weights(), bias, dst, operands)
        packed = execution.pack(self.weights())
        shortcut = execution.shortcut(packed, bias, np.asarray, np.asarray)
        if not shortcut or operands or isinstance(src, BlockedData) or isinstance(dst, BlockedData):
            return lambda: execution.run(src, packed, bias, dst, operands)
        return functools.partial(shortcut, src, dst)

    def _gradients(self, of_weights: Callable[[Data, Data], Array]) -> None:
        self.gradient = of_weights(self.src, self.dst)
        if bias := self._desc.bias:
            diff_dst = self.src if is_reversed(self._desc) else self.dst
            self.diff_bias = bias_gradient(diff_dst[(slice(None),) * 4], NUMPY_DTYPES[bias.dtype])

    def _stored(
        self, desc: MemoryDesc, scale: float = 1.0, gap: float = 0.0, strided: bool = False
    ) -> Array:
        *outer, inner = _format(desc).stored_shape(desc.dims)
        array = buffers.aligned_empty((*outer, inner + strided), NUMPY_DTYPES[desc.dtype])
        flat = array.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            count = min(_CHUNK, flat.size - start)
            if desc.dtype in FLOATS:
                values = self._random.uniform(-scale, scale, count)
                flat[start : start + _CHUNK] = values + np.copysign(gap, values) if gap else values
            else:
                low, high = BYTE_RANGES.get(desc.dtype, (-1000, 1000))
                integers = self._random.integers(low, high + 1, count)
                flat[start : start + _CHUNK] = integers | 1 if gap else integers
        return array[..., :inner]


def _format(desc: MemoryDesc) -> Format:
    return format_of(desc) or parse_tag("abx", len(desc.dims))


def _data_descs(desc: Desc, p: Problem) -> tuple[MemoryDesc, MemoryDesc]:
    src, dst = data_of(desc)
    return MemoryDesc(src.dims, src.dtype, p.src.tag), MemoryDesc(dst.dims, dst.dtype, p.dst.tag)


def _plain(desc: MemoryDesc) -> MemoryDesc:
    return desc if format_of(desc) else MemoryDesc(desc.dims, desc.dtype, "abx")


def _operand_descs(desc: Desc, attr: Attr, p: Problem) -> list[MemoryDesc]:
    dims = data_of(desc)[1].dims
    tag = "abx" if p.dst.layout is Layout.CHANNELS_FIRST or p.kind == "matmul" else "axb"
    return [
        MemoryDesc(
            dims if op.shape is None else broadcast_shape("post_ops", op.shape, dims),
            op.dtype or p.step_dtype,
            tag,
        )
        for op in attr.post_ops
        if isinstance(op, Binary)
    ]


def _logical(desc: MemoryDesc, stored: Array) -> Array:
    layout = _format(desc)
    return (
        Blocked(stored, layout, desc.dims).read() if layout.blocks else logical_view(stored, layout)
    )


def _data(desc: MemoryDesc, stored: Array) -> Data:
    layout = _format(desc)
    return (
        BlockedData(stored, layout, desc.dims)
        if layout.blocks
        else data_view(_logical(desc, stored))
    )
