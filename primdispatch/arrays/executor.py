"""The frame around each NumPy executor: its packed weights, its buffers and its epilogue."""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from primdispatch.arrays import epilogue
from primdispatch.arrays.blas import small_product_limit
from primdispatch.arrays.buffers import Shape, carve, carved_bytes
from primdispatch.core.cost import Work, seconds
from primdispatch.core.counting import ceil_div, round_up, useful_threads
from primdispatch.core.implementation import Call, Conf, Runner, Target
from primdispatch.core.problem import Extent, Layout, Problem, Triple
from primdispatch.core.types import ARITHMETIC
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import Packing

_BAND_BYTES = 4 << 20
_HANDOVER_CALLS = 40  # waking threads and passing the GIL around costs as much as this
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
    width: int  # output channels are cut into panels of this many, which count as groups

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        panels = weights.reshape(-1, self.width, *self.shape[2:])
        moved = panels.transpose([_WEIGHTS_AXES.index(axis) for axis in self.order])
        packed.reshape(moved.shape)[...] = moved
        flush_subnormals(packed, self.dtype)


def permuted(p: Problem, order: str, width: int | None = None) -> Permuted:
    return Permuted(order, weights_shape(p), p.arithmetic.name, width or p.oc)


def packing_work(p: Problem, packing: Packing) -> Work:
    # A copy that transposes moves one element at a time.
    transposes = not (isinstance(packing, Permuted) and packing.order == "goidhw")
    elements = (4 + 8 * transposes) * p.weights_elements + packing.size
    return Work(numpy_bytes=elements * p.arithmetic.itemsize, calls=6)


def _over_bands(
    work: Work, bands: int, pieces: tuple[int, ...], weights_bytes: int, threads: int
) -> tuple[Work, bool]:
    """The work with every band's calls, and whether threads of our own should share the bands.

    They share the copies too, which BLAS's threads do not, but cost more to start. `pieces` is how
    finely each axis can be cut.
    """
    never_blas = bool(small_product_limit(threads))
    serial = attrs.evolve(work, calls=work.calls * bands, threads=1 if never_blas else work.threads)
    *outer, finest = itertools.accumulate(pieces, operator.mul)
    team = useful_threads(next((count for count in outer if count >= threads), finest), threads)
    shared = attrs.evolve(
        work,
        bytes=work.bytes + (team - 1) * weights_bytes,
        threads=team,
        numpy_bytes=work.numpy_bytes / team,
        calls=work.calls * round_up(bands, math.ceil(team)) + _HANDOVER_CALLS,
    )
    # Where other layers leave BLAS's threads spinning, ours must promise a clear gain.
    if seconds(shared, None) < (1 if never_blas else 0.6) * seconds(serial, None):
        return shared, True
    return serial, False


class Band(NamedTuple):
    src: Array
    weights: Array
    bias: Array | None
    sums: Array


@attrs.frozen(kw_only=True)
class NumpyExecutor(abc.ABC):
    """Subclasses compute the sums of one band. They never block: the dispatcher's wrapper does."""

    layout: Layout = Layout.CHANNELS_LAST  # of the destination
    adds_bias: bool = False  # else the epilogue does

    @abc.abstractmethod
    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        """The shapes of the scratch arrays that `multiply` gets."""

    @abc.abstractmethod
    def multiply(self, p: Problem, band: Band, buffers: list[Array]) -> Iterator[Call]:
        """The calls that fill `band.sums` with the convolution."""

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
        target: Target,
        summary: str,
        packing: Packing,
        work: Work,
        *,
        src_layout: Layout | None = None,
        band_multiple: Triple = (1, 1, 1),
    ) -> Conf:
        """`work` is that of `multiply`, with the calls of one band."""
        itemsize = p.arithmetic.itemsize
        epilogue_bytes = epilogue.passes(p, self.adds_bias) * p.dst_elements * itemsize
        # Each band reads all the weights again, so bands grow with them.
        weights_bytes = packing.size * itemsize
        one_block = self.scratch_bytes(p, (1, *band_multiple), 1)
        band_bytes = max(_BAND_BYTES, 2 * weights_bytes, 2 * one_block)
        touched = self.scratch_bytes(p, p.extent, 1) + p.dst_elements * itemsize
        work = attrs.evolve(
            work,
            flops=work.flops * itemsize / 4,
            numpy_bytes=work.numpy_bytes + epilogue_bytes,
            calls=work.calls + 12 + 3 * len(p.steps),
        )
        pieces = tuple(map(ceil_div, p.extent, (1, *band_multiple)))
        bands = max(1, ceil_div(touched, band_bytes))
        work, in_parallel = _over_bands(work, bands, pieces, weights_bytes, target.threads)
        return Conf(
            summary=summary,
            executor=self,
            packing=packing,
            work=work,
            packing_work=packing_work(p, packing),
            src_layout=src_layout,
            dst_layout=self.layout,
            takes_views=True,
            band_bytes=band_bytes,
            parallel_bands=in_parallel,
            blas_threads=work.threads > 1 and not in_parallel,
            band_multiple=band_multiple,
        )

    def _all_buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        return [*self.buffers(p, extent), *[self.data_shape(extent, p.out_channels)] * p.reads_dst]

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
    ) -> Iterator[Call]:
        buffers = carve(scratch, shapes, weights.dtype)
        sums = self.as_data(buffers.pop()) if p.reads_dst else dst
        yield from self.multiply(p, Band(src, weights, bias, sums), buffers)
        yield from epilogue.calls(p, sums, None if self.adds_bias else bias, dst, operands)
