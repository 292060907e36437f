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
from primdispatch.arrays.buffers import Shape, carve, carved_bytes, shaped
from primdispatch.arrays.windows import numpy_copy, without_unread_cells
from primdispatch.core.cost import Work, seconds
from primdispatch.core.counting import ceil_div, round_up, useful_threads
from primdispatch.core.implementation import Call, Conf, Runner, Target
from primdispatch.core.problem import Extent, Layout, Problem, Triple
from primdispatch.core.types import SMALLEST_WEIGHT, itemsize
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.memory import Packing, format_of

_BAND_BYTES = 4 << 20
_HANDOVER_CALLS = 40  # waking threads and passing the GIL around costs as much as this
_WEIGHTS_AXES = "goidhw"
_FLUSH_CHUNK = 1 << 16
_PACK_CHUNK = 1 << 22  # Python sees Ctrl-C between two of them


def flush_subnormals(packed: Array, dtype: str) -> None:
    if smallest := SMALLEST_WEIGHT.get(dtype):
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
        moved = self._moved(weights)
        target, axis = packed.reshape(moved.shape), moved.shape.index(max(moved.shape))
        step = max(1, _PACK_CHUNK * moved.shape[axis] // max(1, moved.size))
        for start in range(0, moved.shape[axis], step):
            piece = (slice(None),) * axis + (slice(start, start + step),)
            target[piece] = moved[piece]
        flush_subnormals(packed, self.dtype)

    def in_place(self, weights: Array) -> Array | None:
        moved = self._moved(weights)
        suits = moved.flags.c_contiguous and moved.flags.aligned
        return moved.reshape(-1) if suits and moved.dtype == NUMPY_DTYPES[self.dtype] else None

    def unpacked(self, packed: Array) -> Array:
        """The view that `pack` would fill, where there are no panels."""
        stored = packed.reshape([self.shape[_WEIGHTS_AXES.index(axis)] for axis in self.order])
        return stored.transpose([self.order.index(axis) for axis in _WEIGHTS_AXES])

    def _moved(self, weights: Array) -> Array:
        panels = weights.reshape(-1, self.width, *self.shape[2:])
        return panels.transpose([_WEIGHTS_AXES.index(axis) for axis in self.order])


def permuted(p: Problem, order: str, width: int | None = None) -> Permuted:
    return Permuted(order, p.weights_shape, p.arithmetic.name, width or p.oc)


def matrices(p: Problem, dtype: str) -> Permuted:
    """A matmul's weights as [K][N], or as [N][K] if they are stored like that."""
    layout = format_of(p.weights)
    by_outputs = layout is not None and layout.order[-1] == len(layout.order) - 2
    return Permuted("goidhw" if by_outputs else "gidhwo", p.weights_shape, dtype, p.oc)


def reading_in_place(p: Problem, conf: Conf, packing: Permuted) -> Conf:
    """For `matrices`: weights that are stored as they would be packed are not copied."""
    if format_of(p.weights) and packing.dtype == p.weights.dtype and not p.weights_zero_points:
        return attrs.evolve(conf, in_place=packing.in_place, packing_work=Work(calls=0))
    return conf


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


def widen(p: Problem, wide: Array, src: Array, operands: Sequence[Array]) -> Call:
    """Copy the source, less its zero point."""
    return (np.subtract, src, operands[-1], wide) if p.has_src_zero_point else numpy_copy(wide, src)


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
    widens: bool = False  # the source passes through a buffer, for its type or its zero point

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
        in_epilogue = epilogue.temporary_bytes(p, p.arithmetic.itemsize) * math.prod(extent)
        temporary = max(self.temporary_bytes(p, extent), in_epilogue)
        return carved_bytes(self._all_buffers(p, extent), p.arithmetic.itemsize) + temporary

    def build(self, p: Problem, threads: int) -> Runner:
        return functools.partial(self._run, p, self._all_buffers(p, p.extent))

    def data_shape(self, extent: Shape, channels: int) -> Shape:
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
        size = p.arithmetic.itemsize
        widens = p.has_src_zero_point or bool(src_layout and p.src.dtype != p.arithmetic.name)
        executor = attrs.evolve(self, widens=widens)
        passes = epilogue.passes(p, self.adds_bias) * p.dst_elements
        passes += (2 * widens + epilogue.cast_passes(p.src.dtype)) * p.src_elements
        # Each band reads all the weights again, so bands grow with them.
        weights_bytes = packing.size * size
        one_block = executor.scratch_bytes(p, (1, *band_multiple), 1)
        band_bytes = max(_BAND_BYTES, 2 * weights_bytes, 2 * one_block)
        touched = executor.scratch_bytes(p, p.extent, 1) + p.dst_elements * itemsize(p.dst.dtype)
        work = attrs.evolve(
            work,
            flops=work.flops * size / 4,
            numpy_bytes=work.numpy_bytes + passes * size,
            calls=work.calls + 12 + 3 * len(p.steps),
        )
        pieces = tuple(map(ceil_div, p.extent, (1, *band_multiple)))
        bands = max(1, ceil_div(touched, band_bytes))
        work, in_parallel = _over_bands(work, bands, pieces, weights_bytes, target.threads)
        return Conf(
            summary=summary,
            executor=executor,
            packing=packing,
            work=work,
            packing_work=packing_work(p, packing),
            src_layout=None if widens else src_layout,
            dst_layout=self.layout,
            takes_views=True,
            band_bytes=band_bytes,
            parallel_bands=in_parallel,
            blas_threads=work.threads > 1 and not in_parallel,
            band_multiple=band_multiple,
        )

    def _all_buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        shapes = self.buffers(p, extent)
        if self.widens:
            shapes.append(self.data_shape(p.window_extent(extent), p.in_channels))
        if not epilogue.sums_in_dst(p):
            shapes.append(self.data_shape(extent, p.out_channels))
        return shapes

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
        sums = dst if epilogue.sums_in_dst(p) else self.as_data(buffers.pop())
        if self.widens:
            src, p = without_unread_cells(src, p)
            shape = self.data_shape(src.shape[:4], p.in_channels)
            wide = self.as_data(shaped(buffers.pop().reshape(-1), shape))
            yield widen(p, wide, src, operands)
            src = wide
        yield from self.multiply(p, Band(src, weights, bias, sums), buffers)
        yield from epilogue.calls(p, sums, None if self.adds_bias else bias, dst, operands)
