"""The frame around each NumPy executor: its packed weights, its buffers and its epilogue."""

import abc
import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from primdispatch.arrays import epilogue
from primdispatch.arrays.buffers import Shape, carve, carved_bytes
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Conf, Runner
from primdispatch.core.problem import Extent, Layout, Problem, Triple
from primdispatch.core.types import ARITHMETIC
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import Packing

_BAND_BYTES = 8 << 20
_WEIGHTS_AXES = "goidhw"
_FLUSH_CHUNK = 1 << 16


def weights_shape(p: Problem) -> Shape:
    return (p.groups, p.oc, p.ic, *p.kernel)


def flush_subnormals(packed: Array, dtype: str) -> None:
    if smallest := ARITHMETIC[dtype].smallest_weight:
        for start in range(0, packed.size, _FLUSH_CHUNK):
            chunk = packed[start : start + _FLUSH_CHUNK]
            np.putmask(chunk, np.abs(chunk) < smallest, 0)


@attrs.frozen
class Permuted:
    """Weights stored densely, with their axes in another order."""

    order: str  # of the letters goidhw
    shape: Shape  # in goidhw order
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        moved = weights.transpose([_WEIGHTS_AXES.index(axis) for axis in self.order])
        np.copyto(packed.reshape(moved.shape), moved, casting="unsafe")
        flush_subnormals(packed, self.dtype)


def permuted(p: Problem, order: str) -> Permuted:
    return Permuted(order, weights_shape(p), p.arithmetic.name)


def packing_work(p: Problem, packing: Packing) -> Work:
    # A copy that transposes moves one element at a time.
    transposes = not (isinstance(packing, Permuted) and packing.order == "goidhw")
    elements = (4 + 8 * transposes) * p.weights_elements + packing.size
    return Work(numpy_bytes=elements * p.arithmetic.itemsize, calls=6)


@attrs.frozen
class NumpyExecutor(abc.ABC):
    """Subclasses compute the sums of one band. They never block: the dispatcher's wrapper does."""

    layout: Layout = Layout.CHANNELS_LAST  # of the destination

    @abc.abstractmethod
    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        """The shapes of the scratch arrays that `multiply` gets."""

    @abc.abstractmethod
    def multiply(
        self, p: Problem, src: Array, weights: Array, sums: Array, buffers: list[Array]
    ) -> None:
        """Fill `sums` with the convolution, before the bias."""

    def temporary_bytes(self, p: Problem, extent: Extent) -> int:
        """What `multiply` lets NumPy allocate, at most."""
        return 0

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        itemsize = p.arithmetic.itemsize
        in_epilogue = bool(p.steps) * epilogue.TEMPORARIES * math.prod(extent) * p.out_channels
        temporary = max(self.temporary_bytes(p, extent), in_epilogue * itemsize)
        return carved_bytes(self._all_buffers(p, extent), itemsize) + temporary

    def build(self, p: Problem, threads: int) -> Runner:
        return functools.partial(self._run, p, self._all_buffers(p, p.extent))

    def data_shape(self, extent: Extent, channels: int) -> Shape:
        """The shape of a buffer in this executor's layout; `as_data` gives its usual view."""
        if self.layout is Layout.CHANNELS_LAST:
            return (*extent, channels)
        return (extent[0], channels, *extent[1:])

    def as_data(self, buffer: Array) -> Array:
        return buffer if self.layout is Layout.CHANNELS_LAST else buffer.transpose(0, 2, 3, 4, 1)

    def conf(
        self,
        p: Problem,
        summary: str,
        packing: Packing,
        work: Work,
        *,
        src_layout: Layout | None = None,
        band_multiple: Triple = (1, 1, 1),
    ) -> Conf:
        """`work` is that of `multiply`, with the calls of one band."""
        itemsize = p.arithmetic.itemsize
        # Each band reads all the weights again, so bands grow with them.
        band_bytes = max(_BAND_BYTES, 2 * packing.size * itemsize)
        bands = max(1, ceil_div(self.scratch_bytes(p, p.extent, 1), band_bytes))
        return Conf(
            summary=summary,
            executor=self,
            packing=packing,
            work=attrs.evolve(
                work,
                flops=work.flops * itemsize / 4,
                numpy_bytes=work.numpy_bytes + epilogue.passes(p) * p.dst_elements * itemsize,
                calls=(work.calls + 12 + 3 * len(p.steps)) * bands,
            ),
            packing_work=packing_work(p, packing),
            src_layout=src_layout,
            dst_layout=self.layout,
            takes_dst_views=True,
            band_bytes=band_bytes,
            band_multiple=band_multiple,
        )

    def _all_buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        own_sums = any(step.source == "dst" for step in p.steps)
        sums = self.data_shape(extent, p.out_channels) if own_sums else (0,)
        return [sums, *self.buffers(p, extent)]

    def _run(
        self,
        p: Problem,
        shapes: list[Shape],
        src: Array,
        weights: Array,
        bias: Array | None,
        dst: Array,
        operands: Sequence[Array],
        scratch: Array,
    ) -> None:
        own_sums, *buffers = carve(scratch, shapes, p.arithmetic.dtype)
        sums = self.as_data(own_sums) if own_sums.size else dst
        self.multiply(p, src, weights, sums, buffers)
        epilogue.finish(p, sums, bias, dst, operands)
