"""A channels-last convolution as a GEMM: pixels are rows, and output channels are columns.

A task computes a block of pixels by a block of panels. Algorithms differ in how they find rows,
and in where they put the results.
"""

import functools
import math
from collections.abc import Callable, Iterator

import attrs

from primdispatch.core.cost import Work
from primdispatch.core.counting import LINE_FLOATS, ceil_div, even_block, round_up, useful_threads
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.core.types import itemsize
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.values import Index, Int, Ptr
from primdispatch.jit.vectors import IntVec
from primdispatch.kernels.epilogue import DST, WEIGHTS, Epilogue
from primdispatch.kernels.microkernel import (
    MicroKernel,
    Stream,
    Sums,
    choose_rows,
    micro_kernel,
    row_words,
)
from primdispatch.kernels.panels import Panels
from primdispatch.kernels.products import FLOATS, product_for
from primdispatch.kernels.results import Channels, Results
from primdispatch.kernels.rows import Block, Rows
from primdispatch.kernels.runner import GeneratedExecutor, Tasks
from primdispatch.kernels.source import Reader, Source

_SHORT_DEPTH = 128  # up to here, writing the result takes about as long as computing it
_STREAMED_TILES = 20  # of a block at least: long rows are cheaper to fetch again than weights
_CONVERTED_PIXELS = 48  # with fewer in a block, fetching the weights costs more than is saved
_TASK_PRODUCTS = 1 << 19  # beside these, finding a task's place costs little
_MOST_TASK_PRODUCTS = 1 << 31  # Ctrl-C waits for a whole task


@attrs.frozen
class Gemm:
    source: Source
    rows: Rows
    results: Results
    panels: Panels  # of one group
    micro: MicroKernel
    epilogue: Epilogue
    converts_first: bool  # a block's rows, for all its panels; else the micro-kernel does
    prefetches_rows: bool  # only the first panel reads new rows, and it would wait for memory

    @property
    def isa(self) -> Isa:
        return self.panels.isa

    def emit(self, k: Builder) -> None:
        panels, most = self.panels, k.arg("block_pixels")
        first = k.index // k.arg("pixel_period") % k.arg("pixel_blocks") * most
        column_block = k.index // k.arg("column_period") % k.arg("column_blocks")
        group, panel_block = divmod(column_block, k.arg("panel_blocks"))
        block = Block(group, first, (k.arg("pixels") - first).at_most(most), self.micro.rows)
        first_panel = panel_block * k.arg("block_panels")

        reader, partial = Reader(k, self.source), k.scratch
        spare = partial + most * panels.width
        rows_of = self.rows.locate(
            k, reader, spare + most * (self.micro.row_words * self.converts_first), block
        )
        if self.converts_first:
            rows_of = self.micro.converted(k, reader, block.tiles, rows_of, spare)
        unconverted = None if self.converts_first else reader
        streams = list(self._streams(k, reader, block))
        for column, columns in panels.each(k, first_panel, first_panel + k.arg("block_panels")):
            vectors = ceil_div(columns, k.lanes)
            weights = self.panel(k, group, column, vectors)
            finish = self.results.writer(k, self.epilogue, block, column, columns)
            if (offset := panels.product.offset(reader)) is not None:
                column_sums = weights + (panels.depth - 1) * vectors * k.lanes
                finish = functools.partial(_less_offset, k, offset, column_sums, finish)
            self.micro.sweep(
                k, vectors, weights, block.tiles, partial, rows_of, finish, streams, unconverted
            )

    def panel(self, k: Builder, group: Int, column: Index, vectors: int) -> Ptr:
        start = k.arg("weights_start") + group * self.panels.size
        return k.array(WEIGHTS) + (start + column * self.panels.depth)

    def _streams(self, k: Builder, reader: Reader, block: Block) -> Iterator[Stream]:
        """The next block's memory, where this block would else end up waiting for it."""
        panels, dst = self.panels, k.array(DST, self.epilogue.dtype)
        following = [(self.results.following(dst, block), panels.oc)]
        if self.prefetches_rows:
            following.append((self.rows.following(reader, block), self.rows.run))
        for start, values in following:
            if panels.depth <= _SHORT_DEPTH and start is not None:
                per_turn = block.rows * values * self.micro.unroll * start.itemsize
                pace = ceil_div(per_turn, 4 * panels.count * panels.depth)
                yield Stream(Var(start.typed("f32")), pace, ceil_div(pace, LINE_FLOATS))


def _less_offset(
    k: Builder,
    offset: IntVec,
    column_sums: Ptr,
    finish: Callable[[Int, Sums], None],
    tile: Int,
    sums: Sums,
) -> None:
    excess = [k.load(column_sums + n * k.lanes).bits() * offset for n in range(len(sums[0]))]
    finish(
        tile, [[(a.bits() - b).as_bits() for a, b in zip(row, excess, strict=True)] for row in sums]
    )


def _cut(
    p: Problem,
    source: Rows,
    panels: Panels,
    rows: int,
    converted: int,
    l2_bytes: int,
    extent: Extent,
    threads: int,
) -> Tasks:
    """`panels` are those of one group. Each pixel's row is first `converted` to so many words."""
    groups, pixels = p.groups, math.prod(extent)
    if p.kind == "matmul":
        groups, pixels = max(1, extent[0]), math.prod(extent[1:])
    tiles = max(1, ceil_div(pixels, rows))
    read = p.ic * min(p.taps, math.prod(p.strides)) * itemsize(p.src.dtype)
    pixel_floats = panels.width + source.pixel_floats + converted
    pixel_bytes = read + 4 * pixel_floats
    # Weights that stay in L2 need few rows to pay for them; others are fetched for each block.
    resident = 4 * panels.size <= 0.4 * l2_bytes
    worthwhile = max(16, _TASK_PRODUCTS // (rows * max(panels.size, 256))) if resident else 64
    fitting = l2_bytes // 2 // (pixel_bytes * rows)
    if not resident and not source.pixel_floats:
        fitting = max(fitting, _STREAMED_TILES)
    pixel_blocks = ceil_div(tiles, max(1, min(worthwhile, fitting)))
    # Threads take runs of tasks, so they split the outer operand and each read all of the inner.
    weights_outermost = not resident and 4 * panels.size > pixels * p.ic * itemsize(p.src.dtype)
    shares_groups = p.kind == "matmul" and (groups % threads == 0 or groups >= 8 * threads)
    if not (weights_outermost or shares_groups):
        pixel_blocks = min(tiles, round_up(pixel_blocks, threads))
    block_tiles = ceil_div(tiles, pixel_blocks)
    pixel_blocks, block = ceil_div(tiles, block_tiles), block_tiles * rows
    wanted = 4 * threads if threads > 1 and (weights_outermost or pixel_blocks < threads) else 1
    block_panels = max(1, panels.count // ceil_div(wanted, pixel_blocks * groups))
    longest = _MOST_TASK_PRODUCTS // max(1, block * panels.width * panels.depth)
    block_panels = min(block_panels, even_block(panels.count, max(1, longest)))
    panel_blocks = ceil_div(panels.count, block_panels)
    columns = groups * panel_blocks
    columns_outermost = weights_outermost or (p.kind == "matmul" and groups > 1)
    values = {
        "pixels": pixels,
        "weights_start": 0,
        "block_pixels": block,
        "pixel_blocks": pixel_blocks,
        "block_panels": block_panels,
        "panel_blocks": panel_blocks,
        "column_blocks": columns,
        "pixel_period": 1 if columns_outermost else columns,
        "column_period": pixel_blocks if columns_outermost else 1,
    }
    scratch = block * pixel_floats + source.task_floats
    return Tasks(pixel_blocks * columns, 4 * scratch, values)


def _converted_words(p: Problem, target: Target, source: Rows, panels: Panels) -> int:
    """Narrow panels would each spend a tenth of their time on converting the same rows again."""
    words = row_words(panels.product, source.taps, source.run)
    pays = panels.count > 1 and panels.width < 2 * LINE_FLOATS and source.taps > 0
    room = min(target.l2_bytes, target.max_scratch // (2 * target.threads))
    fits = 4 * words * _CONVERTED_PIXELS <= room
    return words if p.src.dtype != panels.product.factor and pays and fits else 0


def gemm_conf(
    p: Problem,
    target: Target,
    isa: Isa,
    source: Rows,
    summary: str,
    results: Results | None = None,
) -> Conf:
    """Without `results`, the columns are the output channels."""
    product = product_for(p, isa) if source.taps else FLOATS
    packing, epilogue = Panels.of(p, isa, product, source.taps, source.run), Epilogue.of(p)
    panels, groups = packing.of_one_group, packing.shape[0]
    group_pixels = p.pixels // groups if p.kind == "matmul" else p.pixels
    rows = choose_rows(isa, panels.vectors, group_pixels)
    converted = _converted_words(p, target, source, panels)
    cut = functools.partial(_cut, p, source, panels, rows, converted, target.l2_bytes)
    tasks = cut(p.extent, target.threads)
    tiles = tasks.values["block_pixels"] // rows
    micro = micro_kernel(
        isa, product, rows, panels.vectors, source.taps, source.run, tiles, target.l2_bytes
    )
    results = results or Channels(p.oc, p.groups)
    pixels = round_up(group_pixels, rows) * groups
    per_result = panels.depth * micro.time_per_product(panels.vectors) + 2 * epilogue.operations + 4
    per_pixel = source.taps * isa.lanes * (3 * panels.count + 8 * bool(source.pixel_floats))
    conversions = 1 if converted else panels.count * (p.src.dtype != product.factor)
    per_pixel += 3 * conversions * panels.depth
    summary += f", tiles of {rows}x{min(panels.width, panels.padded_oc)}"
    is_large = p.src_elements * itemsize(p.src.dtype) > 16 * target.l2_bytes
    prefetches = is_large and panels.count > 1 and panels.depth <= _SHORT_DEPTH
    kernel = Gemm(Source.of(p), source, results, panels, micro, epilogue, converted > 0, prefetches)
    return Conf(
        summary=f"{summary}, {product.name}" if product.is_integer else summary,
        executor=GeneratedExecutor(kernel, cut),
        packing=packing,
        packing_work=packing.packing_work(target.threads),
        work=Work(
            flops=2 * pixels * (panels.padded_oc * per_result + per_pixel),
            bytes=target.waiting_bytes(p.data_bytes)
            + 4 * packing.size * 8 / (8 + group_pixels / 4),
            threads=useful_threads(tasks.count, target.threads),
        ),
    )
