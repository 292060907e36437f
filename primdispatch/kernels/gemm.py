"""A channels-last convolution as a GEMM: pixels are rows, and output channels are columns.

A task computes a block of pixels by a block of panels. Algorithms differ in how they find rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import attrs

from primdispatch.core.cost import Work
from primdispatch.core.counting import LINE_FLOATS, ceil_div, round_up, useful_threads
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.values import Index, Int, Ptr, Vec
from primdispatch.kernels.epilogue import DST, WEIGHTS, Epilogue
from primdispatch.kernels.microkernel import MicroKernel, Stream, Sums, choose_rows, micro_kernel
from primdispatch.kernels.panels import Panels
from primdispatch.kernels.runner import GeneratedExecutor, Tasks

_SHORT_DEPTH = 128  # up to here, writing the result takes about as long as computing it


class Rows(Protocol):
    """Where the values of a pixel's row lie: `taps` runs of `run` values."""

    @property
    def taps(self) -> int: ...

    @property
    def run(self) -> int: ...

    @property
    def pixel_floats(self) -> int:
        """Scratch for each pixel."""

    @property
    def task_floats(self) -> int:
        """Scratch besides."""

    def locate(
        self, k: Builder, scratch: Ptr, group: Int, first: Int, count: Int, rows: int
    ) -> Callable[[Int, Int], list[Ptr]]:
        """Prepare `count` pixels from `first`. The result gives the runs of (tile, tap)."""


@attrs.frozen
class _Kernel:
    source: Rows
    panels: Panels
    micro: MicroKernel
    epilogue: Epilogue

    @property
    def isa(self) -> Isa:
        return self.panels.isa

    def emit(self, k: Builder) -> None:
        panels, rows, groups = self.panels, self.micro.rows, self.panels.shape[0]
        block = k.arg("block_pixels")
        first = k.index // k.arg("pixel_period") % k.arg("pixel_blocks") * block
        column = k.index // k.arg("column_period") % k.arg("column_blocks")
        group, panel_block = divmod(column, k.arg("panel_blocks"))
        count = (k.arg("pixels") - first).at_most(block)
        first_panel = panel_block * k.arg("block_panels")

        partial, tiles = k.scratch, (count + (rows - 1)) // rows
        rows_of = self.source.locate(k, partial + block * panels.width, group, first, count, rows)
        streams = []
        if panels.depth <= _SHORT_DEPTH and groups == 1:
            pace = ceil_div(rows * panels.oc * self.micro.unroll, panels.count * panels.depth)
            next_block = Var(k.array(DST) + (first + block) * panels.oc)
            streams.append(Stream(next_block, pace, ceil_div(pace, LINE_FLOATS)))
        for channel, channels in panels.each(k, first_panel, first_panel + k.arg("block_panels")):
            weights = k.array(WEIGHTS) + (group * panels.padded_oc + channel) * panels.depth
            store = _Store(
                k,
                self.epilogue,
                rows,
                first,
                count,
                groups * panels.oc,
                group * panels.oc + channel,
                channels,
            )
            vectors = ceil_div(channels, k.lanes)
            self.micro.sweep(k, vectors, weights, tiles, partial, rows_of, store.finish, streams)


@attrs.frozen
class _Store:
    """Sends the tiles of one panel through the epilogue."""

    k: Builder
    epilogue: Epilogue
    rows: int
    first: Int
    count: Int
    pixel_stride: int
    channel: Int
    channels: int

    def finish(self, tile: Int, sums: Sums) -> None:
        k, left = self.k, self.count - tile * self.rows
        offset, width = self._offset(tile), len(sums[0]) * k.lanes

        def store_row(row: Index, vectors: list[Vec]) -> None:
            for n, vector in zip(range(0, width, k.lanes), vectors, strict=True):
                pixel = offset + row * self.pixel_stride
                self.epilogue.store_channels(k, vector, pixel, self.channel + n, self.channels - n)

        for unrolled in (False,) if self.epilogue.is_long else k.either(left >= self.rows):
            if unrolled:
                for m, vectors in enumerate(sums):
                    store_row(m, vectors)
                continue
            spill = k.stack(self.rows * len(sums[0]))
            for n, vector in enumerate(vector for vectors in sums for vector in vectors):
                k.store(spill + n * k.lanes, vector)
            with k.loop(left.at_most(self.rows)) as row:
                store_row(
                    row, [k.load(spill + (row * width + n)) for n in range(0, width, k.lanes)]
                )

    def _offset(self, tile: Int) -> Int:
        return (self.first + tile * self.rows) * self.pixel_stride


def _cut(
    p: Problem, source: Rows, panels: Panels, rows: int, l2_bytes: int, extent: Extent, threads: int
) -> Tasks:
    pixels = math.prod(extent)
    tiles = max(1, ceil_div(pixels, rows))
    pixel_floats = p.ic * min(p.taps, math.prod(p.strides)) + panels.width + source.pixel_floats
    # Weights that stay in L2 need few rows to pay for them; others are fetched for each block.
    resident = 4 * panels.size // p.groups <= 0.4 * l2_bytes
    fitting = l2_bytes // 2 // (4 * pixel_floats * rows)
    pixel_blocks = ceil_div(tiles, max(1, min(16 if resident else 64, fitting)))
    # Threads take runs of tasks, so they split the outer operand and each read all of the inner.
    weights_outermost = not resident and panels.size > pixels * p.in_channels
    if not weights_outermost:
        pixel_blocks = min(tiles, round_up(pixel_blocks, threads))
    block_tiles = ceil_div(tiles, pixel_blocks)
    pixel_blocks, block = ceil_div(tiles, block_tiles), block_tiles * rows
    wanted = 4 * threads if threads > 1 and (weights_outermost or pixel_blocks < threads) else 1
    block_panels = max(1, panels.count // ceil_div(wanted, pixel_blocks * p.groups))
    panel_blocks = ceil_div(panels.count, block_panels)
    columns = p.groups * panel_blocks
    values = {
        "block_pixels": block,
        "pixel_blocks": pixel_blocks,
        "block_panels": block_panels,
        "panel_blocks": panel_blocks,
        "column_blocks": columns,
        "pixel_period": 1 if weights_outermost else columns,
        "column_period": pixel_blocks if weights_outermost else 1,
    }
    scratch = block * (panels.width + source.pixel_floats) + source.task_floats
    return Tasks(pixel_blocks * columns, 4 * scratch, values)


def gemm_conf(p: Problem, target: Target, isa: Isa, source: Rows, summary: str) -> Conf:
    panels, epilogue = Panels.of(p, isa), Epilogue.of(p)
    rows = choose_rows(isa, panels.vectors, p.pixels)
    cut = functools.partial(_cut, p, source, panels, rows, target.l2_bytes)
    tasks = cut(p.extent, target.threads)
    tiles = tasks.values["block_pixels"] // rows
    micro = micro_kernel(isa, rows, panels.vectors, source.taps, source.run, tiles, target.l2_bytes)
    pixels = round_up(p.pixels, rows) * p.groups
    per_result = panels.depth * micro.time_per_product(panels.vectors) + 2 * epilogue.operations + 4
    per_pixel = source.taps * isa.lanes * (3 * panels.count + 8 * bool(source.pixel_floats))
    return Conf(
        summary=f"{summary}, tiles of {rows}x{min(panels.width, panels.padded_oc)}",
        executor=GeneratedExecutor(_Kernel(source, panels, micro, epilogue), cut),
        packing=panels,
        packing_work=panels.packing_work(target.threads),
        work=Work(
            flops=2 * pixels * (panels.padded_oc * per_result + per_pixel),
            bytes=target.waiting_bytes(p.data_bytes) + 4 * panels.size * 8 / (8 + p.pixels / 4),
            threads=useful_threads(tasks.count, target.threads),
        ),
    )
