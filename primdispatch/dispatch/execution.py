"""The shared wrapper: it gives an executor the dense arrays that its conf names.

Any other layout, stride, type and padding mode is copied in and out, one band at a time.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from primdispatch.arrays import buffers
from primdispatch.arrays.blas import blas_threads
from primdispatch.arrays.blocked import BlockedData, Data
from primdispatch.arrays.windows import Copy, gather, numpy_copy
from primdispatch.core.implementation import Conf, Runner
from primdispatch.core.problem import Extent, Layout, Problem
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.dispatch.bands import (
    Bands,
    Staged,
    boxes,
    expected_staging,
    fills_padding,
    plan_bands,
)
from primdispatch.errors import InvalidArguments
from primdispatch.host.cpu import core_budget
from primdispatch.host.isa import Isa
from primdispatch.kernels.reorder import generated_copy
from primdispatch.kernels.runner import GeneratedRunner

_RUNNERS_KEPT = 16  # a problem's bands come in a few shapes: first, middle and last


class Execution:
    """Runs one conf. It holds no weights, and any number of threads may call it at once."""

    def __init__(
        self,
        p: Problem,
        conf: Conf,
        isa: Isa | None,
        *,
        threads: int,
        deterministic: bool,
        budget: int,
    ) -> None:
        self.problem, self.conf, self.isa = p, conf, isa
        self._dtype = p.arithmetic.dtype
        self._budget = budget
        self._planned_threads = 1 if deterministic else threads
        # BLAS cuts its sums by the thread count; generated code never does.
        self._threads = 1 if deterministic and not isa else min(threads, core_budget())
        self._fills_padding = fills_padding(p)
        self._sources = [step.source for step in p.steps if step.has_operand]
        self._reads_dst = any(step.source == "dst" for step in p.steps)
        self._routes: dict[Staged, tuple[Bands, int]] = {}
        self._build = functools.lru_cache(_RUNNERS_KEPT)(conf.executor.build)
        self._copy: Copy = numpy_copy
        if isa:
            self._copy = functools.partial(generated_copy, isa, self._threads)

        # Building now makes a plan pay for compiling, not its first call.
        staged = expected_staging(p, conf)
        bands, threads = self._route(staged)
        self.scratch_bytes = bands.scratch_bytes
        self._whole: Runner | None = None
        if p.batch:
            first_band = p.cut((0, 0, 0, 0), bands.extent)[1]
            is_whole = not staged.any and bands.count == 1
            runner = self._build(p if is_whole else first_band, threads)
            self._whole = runner if is_whole else None

    def shortcut(self, packed: Array, bias: Array | None) -> Callable[[Array, Array], None] | None:
        """Where there is one, a function of (src, dst) that checks nothing and copies nothing.

        The arrays must be dense as their descriptors say, and must not overlap.
        """
        if isinstance(self._whole, GeneratedRunner) and not self._sources:
            return self._whole.bound(packed, bias)
        return None

    def pack(self, weights: Array, buffer: Array | None = None) -> Array:
        """Pack (g, oc, ic, kd, kh, kw) weights, into the bytes of `buffer` if there is one."""
        packing = self.conf.packing
        shape, dtype = (packing.size,), NUMPY_DTYPES[packing.dtype]
        if buffer is None:
            packed = buffers.aligned_empty(shape, dtype)
        else:
            (packed,) = buffers.carve(buffer, [shape], dtype)
        with np.errstate(all="ignore"), blas_threads(self._threads):
            packing.pack(weights, packed, self._threads)
        return packed

    def run_unpacked(
        self, src: Data, weights: Array, bias: Array | None, dst: Data, operands: Sequence[Array]
    ) -> None:
        packing = self.conf.packing
        buffer = buffers.borrow(packing.size * NUMPY_DTYPES[packing.dtype].itemsize)
        self.run(src, self.pack(weights, buffer), bias, dst, operands)
        buffers.give_back(buffer)

    def run(
        self, src: Data, packed: Array, bias: Array | None, dst: Data, operands: Sequence[Array]
    ) -> None:
        """Data and operands are indexed (n, d, h, w, c); operands may have axes of size 1."""
        if not self.problem.batch:
            return
        # Outputs are written while inputs are still being read.
        if np.may_share_memory(_stored(src), _stored(dst)):
            src = src.copy()
        if bias is not None:
            bias = self._dense(bias.copy() if np.may_share_memory(bias, _stored(dst)) else bias)
        operands = [self._operand(*pair, dst) for pair in zip(self._sources, operands, strict=True)]
        staged = Staged(
            self._fills_padding or not self._takes(src, self.conf.src_layout),
            not self._takes(dst, self.conf.dst_layout),
            tuple(
                not self._takes(operand, self.conf.dst_layout)
                for source, operand in zip(self._sources, operands, strict=True)
                if source == "full"
            ),
        )
        bands, threads = self._routes.get(staged) or self._route(staged)
        scratch = buffers.borrow(bands.scratch_bytes)
        arrays = (src, packed, bias, dst, operands, scratch)
        if self.isa and not staged.any:
            self._run_bands(staged, bands, threads, *arrays)
        else:
            # Overflow and NaN are values here, as they are in generated code.
            with np.errstate(all="ignore"), blas_threads(self._threads):
                self._run_bands(staged, bands, threads, *arrays)
        buffers.give_back(scratch)

    def _route(self, staged: Staged) -> tuple[Bands, int]:
        p, executor = self.problem, self.conf.executor
        bands = plan_bands(p, self.conf, staged, self._planned_threads, self._budget)
        if bands.scratch_bytes > self._budget:
            raise InvalidArguments(
                f"src, out or an operand is not dense, and copying it needs {bands.scratch_bytes:,}"
                f" bytes, above max_scratch ({self._budget:,}); pass dense arrays or raise it"
            )
        # Bands never depend on how many threads really run, so neither do the result's bits.
        shared = bands.scratch_bytes - executor.scratch_bytes(
            p, bands.extent, self._planned_threads
        )
        for threads in dict.fromkeys([*range(self._threads, 0, -1), self._planned_threads]):
            nbytes = shared + executor.scratch_bytes(p, bands.extent, threads)
            if nbytes <= self._budget:
                break
        self._routes[staged] = (Bands(bands.extent, bands.buffers, nbytes, bands.count), threads)
        return self._routes[staged]

    def _dense(self, values: Array) -> Array:
        flags = values.flags
        if values.dtype == self._dtype and flags.c_contiguous and flags.aligned:
            return values
        with np.errstate(all="ignore"):
            return values.astype(self._dtype, order="C")

    def _operand(self, source: str, operand: Array, dst: Data) -> Array:
        if np.may_share_memory(operand, _stored(dst)):
            operand = operand.copy(order="K")
        if source == "scalar":
            return self._dense(operand)
        shape = dst.shape if source == "full" else (1, 1, 1, 1, dst.shape[-1])
        if operand.shape != shape:
            operand = np.broadcast_to(operand, shape)
        return operand if source == "full" else self._dense(operand)

    def _takes(self, array: Data, layout: Layout | None) -> bool:
        if isinstance(array, BlockedData):
            return False
        if layout is None:
            return True
        flags = (array if layout is Layout.CHANNELS_LAST else array.transpose(0, 4, 1, 2, 3)).flags
        return flags.c_contiguous and flags.aligned and array.dtype == self._dtype

    def _run_bands(
        self,
        staged: Staged,
        bands: Bands,
        threads: int,
        src: Data,
        packed: Array,
        bias: Array | None,
        dst: Data,
        operands: Sequence[Array],
        scratch: Array,
    ) -> None:
        p, conf = self.problem, self.conf
        if bands.count == 1 and not staged.any:
            runner = self._whole or self._build(p, threads)
            runner(_stored(src), packed, bias, _stored(dst), operands, scratch)
            return
        src_buffer, *result_buffers = buffers.carve(scratch, bands.buffers, self._dtype)
        scratch = scratch[buffers.carved_bytes(bands.buffers, self._dtype.itemsize) :]
        full = [index for index, source in enumerate(self._sources) if source == "full"]

        def needs_copy(flagged: bool, array: Data, box: tuple[slice, ...]) -> bool:
            return flagged or not (conf.takes_dst_views or self._takes(array[box], conf.dst_layout))

        for start, extent in boxes(p.extent, bands.extent):
            box = tuple(slice(at, at + size) for at, size in zip(start, extent, strict=True))
            band, band_src = self._source_band(src, staged.src, start, extent, src_buffer)
            band_operands = list(operands)
            for index, flagged, buffer in zip(
                full, staged.operands, result_buffers[1:], strict=True
            ):
                band_operands[index] = values = operands[index][box]
                if needs_copy(flagged, operands[index], box):
                    band_operands[index] = _shaped(buffer, values.shape, conf.dst_layout)
                    self._copy(band_operands[index], values)

            run = self._build(band, threads)
            if not needs_copy(staged.dst, dst, box):
                run(band_src, packed, bias, dst[box], band_operands, scratch)
                continue
            result = _shaped(result_buffers[0], (*extent, p.out_channels), conf.dst_layout)
            if self._reads_dst:
                self._copy(result, dst[box])
            run(band_src, packed, bias, result, band_operands, scratch)
            if isinstance(dst, BlockedData):
                dst[box] = result
            else:
                self._copy(dst[box], result)

    def _source_band(
        self, src: Data, flagged: bool, start: Extent, extent: Extent, buffer: Array
    ) -> tuple[Problem, Array]:
        p, layout = self.problem, self.conf.src_layout
        if extent == p.extent and not flagged:
            return p, _stored(src)
        cells, band = p.cut(start, extent)
        images = slice(start[0], start[0] + extent[0])
        if not flagged:
            view = src[images, *(slice(axis.start, axis.stop) for axis in cells)]
            if self._takes(view, layout):
                return band, view
        copy = _shaped(buffer, (extent[0], *band.in_size, p.in_channels), layout or p.src.layout)
        gather(copy, src, images, cells, p.padding_mode, self._copy)
        return band, copy


def _stored(array: Data) -> Array:
    return array.stored if isinstance(array, BlockedData) else array


def _shaped(buffer: Array, shape: tuple[int, ...], layout: Layout | None) -> Array:
    """The start of a flat buffer as (n, d, h, w, c) data."""
    if layout is not Layout.CHANNELS_FIRST:
        return np.ndarray(shape, buffer.dtype, buffer.data)
    first = np.ndarray((shape[0], shape[4], *shape[1:4]), buffer.dtype, buffer.data)
    return first.transpose(0, 2, 3, 4, 1)
