"""The shared wrapper: it gives an executor the dense arrays that its conf names.

Any other layout, stride and padding mode is copied in and out, one band at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from primdispatch.arrays import buffers, team
from primdispatch.arrays.blas import blas_threads
from primdispatch.arrays.blocked import BlockedData, Data
from primdispatch.arrays.tape import Tape
from primdispatch.arrays.windows import gather
from primdispatch.core.implementation import Call, Conf, Runner
from primdispatch.core.problem import Layout, Problem, Triple
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.dispatch.bands import (
    Limits,
    Staged,
    box_at,
    executor_bytes,
    plan_bands,
    without_gaps,
)
from primdispatch.errors import InvalidArguments
from primdispatch.host.isa import Isa
from primdispatch.kernels.reorder import copy_for
from primdispatch.kernels.runner import GeneratedRunner

_BANDS_KEPT = 32  # with more bands than this, working them out costs little beside running them
_RUNNERS_KEPT = 16  # bands come in a few shapes: first, middle and last


class _Band(NamedTuple):
    box: tuple[slice, ...]  # of the destination
    cells: tuple[range, ...]  # of the source; none for all of it, as it is
    dilation: Triple  # in the copy of those cells
    src_shape: tuple[int, ...]
    dst_shape: tuple[int, ...]
    run: Runner


def is_dense(array: Data, layout: Layout | None, dtype: str) -> bool:
    """Whether an executor that names this layout can take the array."""
    if isinstance(array, BlockedData):
        return False
    if layout is None:
        return True
    flags = (array if layout is Layout.CHANNELS_LAST else array.transpose(0, 4, 1, 2, 3)).flags
    return flags.c_contiguous and flags.aligned and array.dtype == NUMPY_DTYPES[dtype]


def stored(array: Data) -> Array:
    return array.stored if isinstance(array, BlockedData) else array


class Route:
    """The bands, copies and scratch for one choice of which arrays are staged."""

    def __init__(
        self, p: Problem, conf: Conf, isa: Isa | None, staged: Staged, limits: Limits
    ) -> None:
        self._p, self._conf, self._isa, self._staged = p, conf, isa, staged
        self._bands = bands = plan_bands(p, conf, staged, limits.planned_threads, limits.scratch)
        if bands.scratch_bytes > limits.scratch:
            raise InvalidArguments(
                f"src, out or an operand is not dense, and copying it needs {bands.scratch_bytes:,}"
                f" bytes, above max_scratch ({limits.scratch:,}); pass dense arrays or raise it"
            )

        # The bands do not depend on how many threads really run, so neither do the result's bits.
        def own_bytes(threads: int) -> int:
            return executor_bytes(p, conf, bands.extent, threads)

        staging = bands.scratch_bytes - own_bytes(limits.planned_threads)
        counts = [*range(limits.threads, 0, -1), limits.planned_threads]
        self._threads = next(n for n in counts if staging + own_bytes(n) <= limits.scratch)
        self._band_bytes = staging + own_bytes(self._threads)
        self._team = 1
        if bands.in_parallel:
            fitting = limits.scratch // max(self._band_bytes, 1)
            self._team = max(1, min(limits.threads, bands.count, fitting))
        # BLAS cuts its sums by its thread count.
        self._blas_threads = min(limits.threads, limits.planned_threads) if conf.blas_threads else 1
        self.scratch_bytes = self._band_bytes * self._team

        self._copy = copy_for(isa, limits.threads)
        self._staging_bytes = buffers.carved_bytes(bands.buffers, 1)
        self._full = [(at, step.dtype) for at, step in enumerate(p.operand_steps) if step.dtype]
        self._build = functools.lru_cache(_RUNNERS_KEPT)(conf.executor.build)
        self._band = functools.lru_cache(_BANDS_KEPT)(self._work_out_band)
        first = self._band(0)  # so that a plan pays for compiling, not its first call
        self.whole = first.run if bands.count == 1 and not staged.any else None

    def run(
        self, src: Data, packed: Array, bias: Array | None, dst: Data, operands: Sequence[Array]
    ) -> None:
        if isinstance(self.whole, GeneratedRunner):
            self.whole.run(stored(src), packed, bias, stored(dst), operands)
            return

        def run_band(index: int, scratch: Array) -> None:
            for call in self._calls(self._band(index), src, packed, bias, dst, operands, scratch):
                call[0](*call[1:])

        self._for_each_band(run_band)

    def taped(
        self,
        packed: Array,
        bias: Array | None,
        constants: Sequence[Array],
        as_src: Callable[[Array], Array],
        as_dst: Callable[[Array], Array],
    ) -> Callable[[Array, Array], None] | None:
        """`run` for a plan's dense arrays and fixed operands. Each band is worked out once."""
        if self._bands.count > _BANDS_KEPT:
            return None
        tapes: dict[int, Tape] = {}
        packed, bias = buffers.read_only(packed), None if bias is None else buffers.read_only(bias)

        def run(src: Array, dst: Array) -> None:
            flat_src, flat_dst = src.ravel("K"), dst.ravel("K")

            def run_band(index: int, scratch: Array) -> None:
                bases = (flat_src, flat_dst, scratch)
                if index not in tapes:
                    arrays = (as_src(src), packed, bias, as_dst(dst), constants, scratch)
                    tapes[index] = Tape(self._calls(self._band(index), *arrays), bases)
                tapes[index].play(bases)

            self._for_each_band(run_band)

        return run

    def _for_each_band(self, run_band: Callable[[int, Array], None]) -> None:
        scratch, step = buffers.borrow(self.scratch_bytes), self._band_bytes

        def on_thread(thread: int, index: int) -> None:
            # Exactly a band's share: a tape is replayed on buffers of other lengths.
            run_band(index, scratch[thread * step : (thread + 1) * step])

        with np.errstate(all="ignore"):  # overflow and NaN are values, as in generated code
            if self._isa:
                for index in range(self._bands.count):
                    on_thread(0, index)
            else:
                limit = blas_threads(self._blas_threads)
                try:
                    with limit:
                        team.share(on_thread, self._bands.count, self._team)
                except BaseException:
                    limit.release()
                    raise
        buffers.give_back(scratch)

    def _work_out_band(self, index: int) -> _Band:
        p = self._p
        start, extent = box_at(p.extent, self._bands.extent, index)
        cells: tuple[range, ...] = ()
        band = p
        if extent != p.extent or self._staged.src:
            cells, band = p.cut(start, extent)
        if (close := without_gaps(p, self._conf, extent)).dilation != p.dilation:
            size = close.window_extent(extent)[1:]
            band = attrs.evolve(band, dilation=close.dilation, in_size=size)
        return _Band(
            tuple(slice(at, at + size) for at, size in zip(start, extent, strict=True)),
            cells,
            band.dilation,
            (extent[0], *band.in_size, p.in_channels),
            (*extent, p.out_channels),
            self._build(band, self._threads),
        )

    def _calls(
        self,
        band: _Band,
        src: Data,
        packed: Array,
        bias: Array | None,
        dst: Data,
        operands: Sequence[Array],
        scratch: Array,
    ) -> Iterator[Call]:
        if self.whole:
            yield from self.whole(stored(src), packed, bias, stored(dst), operands, scratch)
            return
        p, layout = self._p, self._conf.dst_layout
        for_src, for_dst, *for_operands = buffers.carve(scratch, self._bands.buffers, scratch.dtype)
        scratch = scratch[self._staging_bytes :]
        if p.kind == "matmul":
            packed = packed.reshape(p.batch, -1)[band.box[0]].reshape(-1)

        source = self._source_view(band, src)
        if source is None:
            src_layout = self._conf.src_layout or p.src.layout
            source = buffers.as_data(for_src, band.src_shape, src_layout, p.src.dtype)
            for place, cells in self._pieces(band):
                yield from gather(
                    source[:, *place], src, band.box[0], cells, p.padding_mode, self._copy
                )
        operands = list(operands)
        for (index, dtype), flagged, buffer in zip(
            self._full, self._staged.operands, for_operands, strict=True
        ):
            operands[index] = values = operands[index][band.box]
            if flagged or not self._takes(values, layout, dtype):
                operands[index] = buffers.as_data(buffer, band.dst_shape, layout, dtype)
                yield self._copy(operands[index], values)

        if not self._staged.dst and self._takes(view := dst[band.box], layout, p.dst.dtype):
            yield from band.run(source, packed, bias, view, operands, scratch)
            return
        result = buffers.as_data(for_dst, band.dst_shape, layout, p.dst.dtype)
        if p.reads_dst:
            yield self._copy(result, dst[band.box])
        yield from band.run(source, packed, bias, result, operands, scratch)
        if p.reads_only:
            return
        if isinstance(dst, BlockedData):
            yield dst.__setitem__, band.box, result
        else:
            yield self._copy(dst[band.box], result)

    def _pieces(self, band: _Band) -> Iterator[tuple[tuple[slice, ...], tuple[range, ...]]]:
        """Boxes of the copy, with their source cells: one, unless gaps are left out."""
        axes = []
        for cells, apart, close in zip(band.cells, self._p.dilation, band.dilation, strict=True):
            starts, size = (cells[::apart], close) if close < apart else ([cells.start], len(cells))
            axes.append(
                [
                    (slice(n * size, (n + 1) * size), range(at, at + size))
                    for n, at in enumerate(starts)
                ]
            )
        for piece in itertools.product(*axes):
            yield tuple(place for place, _ in piece), tuple(cells for _, cells in piece)

    def _takes(self, view: Array, layout: Layout | None, dtype: str) -> bool:
        return self._conf.takes_views or is_dense(view, layout, dtype)

    def _source_view(self, band: _Band, src: Data) -> Array | None:
        """Unless it must be copied."""
        if self._staged.src:
            return None
        if not band.cells:
            return stored(src)
        view = src[band.box[0], *(slice(axis.start, axis.stop) for axis in band.cells)]
        return view if self._takes(view, self._conf.src_layout, self._p.src.dtype) else None
