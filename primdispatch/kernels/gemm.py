"""A channels-last convolution as a GEMM: pixels are rows, and output channels are columns.

A task computes a block of pixels by a block of panels. Algorithms differ in how they find rows.
"""

import math
from collections.abc import Callable
from typing import Protocol

import attrs

from primdispatch.core.cost import Work
from primdispatch.core.counting import LINE_FLOATS, ceil_div, even_block, round_up
from primdispatch.core.implementation import Conf, Runner, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.pool import job_scratch_bytes
from primdispatch.jit.values import Index, Int, Ptr
from primdispatch.kernels.epilogue import DST, WEIGHTS, Epilogue, convolution_runner
from primdispatch.kernels.microkernel import MicroKernel, Stream, Sums, choose_rows, micro_kernel, T
from primdispatch.kernels.panels import Panels
from primdispatch.kernels.tasks import useful_threads

_SHORT_DEPTH = 128  # up to here, writing the result takes about as long as computing it


class Rows(Protocol):
    """Where the values of a pixel's row lie: `taps` runs of `run` values."""

    @property
    def taps(self) -> int: ...

    @property
    def run(self) -> int: ...

    def scratch_floats(self, pixels: Index) -> Index: ...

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
        if panels.depth <= T("SD",_SHORT_DEPTH) and groups == 1:
            pace = ceil_div(rows * panels.oc * self.micro.unroll, panels.count * panels.depth)
            next_block = Var(k.array(DST) + (first + block) * panels.oc)
            streams.append(Stream(next_block, pace, ceil_div(pace, LINE_FLOATS)))
        for channel, channels in panels.each(k, first_panel, first_panel + k.arg("block_panels")):
            weights = k.array(WEIGHTS) + (group * panels.padded_oc + channel) * panels.depth
            store = _Store(
                k, self.epilogue, rows, first, count, groups * panels.oc, group * panels.oc + channel, channels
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

        def store_row(row: Index, vectors: list) -> None:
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
                store_row(row, [k.load(spill + (row * width + n)) for n in range(0, width, k.lanes)])

    def _offset(self, tile: Int) -> Int:
        return (self.first + tile * self.rows) * self.pixel_stride


@attrs.frozen
class _Blocks:
    pixels: int
    pixel_blocks: int
    panels: int
    panel_blocks: int
    tasks: int
    weights_outermost: bool
    task_bytes: int


@attrs.frozen
class _Executor:
    kernel: _Kernel
    l2_bytes: int

    def blocks(self, p: Problem, pixels: int, threads: int) -> _Blocks:
        return _blocks(p, self.kernel.source, self.kernel.panels, self.kernel.micro.rows, pixels, threads, self.l2_bytes)

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        blocks = self.blocks(p, math.prod(extent), threads)
        return job_scratch_bytes(blocks.task_bytes, blocks.tasks, threads)

    def build(self, p: Problem, threads: int) -> Runner:
        blocks = self.blocks(p, p.pixels, threads)
        columns = p.groups * blocks.panel_blocks
        values = {
            "block_pixels": blocks.pixels,
            "pixel_blocks": blocks.pixel_blocks,
            "block_panels": blocks.panels,
            "panel_blocks": blocks.panel_blocks,
            "column_blocks": columns,
            "pixel_period": 1 if blocks.weights_outermost else columns,
            "column_period": blocks.pixel_blocks if blocks.weights_outermost else 1,
        }
        return convolution_runner(self.kernel, p, values, blocks.tasks, blocks.task_bytes, threads)


def _blocks(
    p: Problem, source: Rows, panels: Panels, rows: int, pixels: int, threads: int, l2_bytes: int
) -> _Blocks:
    tiles = max(1, ceil_div(pixels, rows))
    weights_bytes = 4 * panels.size // p.groups
    pixel_bytes = 4 * (p.ic * min(p.taps, math.prod(p.strides)) + panels.width)
    pixel_bytes += 4 * int(source.scratch_floats(1024)) // 1024
    # Weights that stay in L2 need few rows to pay for them; others are fetched again for each block.
    resident = weights_bytes <= l2_bytes * T("RES",40) // 100
    most_tiles = max(1, min(T("RT",16) if resident else T("NT",64), l2_bytes * T("AF",50) // 100 // (pixel_bytes * rows)))
    weights_outermost = not resident and panels.size > pixels * p.in_channels * T("WO",100) // 100
    wanted = threads * T("TPT",4) if threads > 1 else 1
    pixel_blocks = ceil_div(tiles, most_tiles)
    if not weights_outermost and threads > 1:
        pixel_blocks = min(tiles, round_up(pixel_blocks, threads))
    block_tiles = ceil_div(tiles, pixel_blocks)
    pixel_blocks = ceil_div(tiles, block_tiles)
    block_panels = max(1, panels.count // ceil_div(wanted, pixel_blocks * p.groups))
    panel_blocks = ceil_div(panels.count, block_panels)
    block = block_tiles * rows
    return _Blocks(
        block,
        pixel_blocks,
        block_panels,
        panel_blocks,
        pixel_blocks * panel_blocks * p.groups,
        weights_outermost,
        4 * (block * panels.width + int(source.scratch_floats(block))),
    )


def gemm_conf(p: Problem, target: Target, isa: Isa, source: Rows, summary: str, cycles_per_run: float = 0) -> Conf:
    panels = Panels.of(p, isa)
    if T("NV",0) and isa.lanes==T("L",16): panels = attrs.evolve(panels, vectors=T("NV",0))
    rows = choose_rows(isa, panels.vectors, p.pixels)
    blocks = _blocks(p, source, panels, rows, p.pixels, target.threads, target.l2_bytes)
    micro = micro_kernel(isa, rows, panels.vectors, source.taps, source.run, blocks.pixels // rows, target.l2_bytes)
    epilogue = Epilogue.of(p)
    vectors = round_up(p.pixels, rows) * p.groups * panels.padded_oc
    operations = panels.depth * max(1.1, 1.2 / panels.vectors + 0.3) + 2 * epilogue.operations + 4
    return Conf(
        summary=f"{summary}, tiles of {rows}x{min(panels.width, panels.padded_oc)}",
        executor=_Executor(_Kernel(source, panels, micro, epilogue), target.l2_bytes),
        packing=panels,
        packing_work=panels.packing_work(target.threads),
        work=Work(
            flops=2 * vectors * operations + p.pixels * p.groups * source.taps * cycles_per_run * 4 * isa.lanes,
            bytes=1.0 * (p.src_elements + p.dst_elements + panels.size),
            threads=useful_threads(blocks.tasks, target.threads),
        ),
    )
