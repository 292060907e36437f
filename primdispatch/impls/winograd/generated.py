"""Winograd on generated code: its packed weights, its blocks and its cost."""

import functools

import attrs
import numpy as np

from primdispatch.backends.cpu.engine import loaded_launch
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.executor import GeneratedExecutor, Tasks
from primdispatch.backends.cpu.kernels.microkernel import choose_rows, micro_kernel
from primdispatch.backends.cpu.kernels.panels import Panels
from primdispatch.backends.cpu.kernels.products import FLOATS, pairs_for
from primdispatch.backends.cpu.kernels.source import Source
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div, round_up, useful_threads
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.program import Launch, Run
from primdispatch.core.strides import Shape
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.impls.winograd import limits
from primdispatch.impls.winograd.integer import IntegerConvolve, IntegerPacking
from primdispatch.impls.winograd.kernel import Convolve, TransformWeights, spread_stride
from primdispatch.ops.convolution.problem import Convolution

# Tiles in a block: to be worth keeping the weights in L2 beside them, and to hide fetching the
# weights from further away.
_MIN_RESIDENT_TILES = 12
_MIN_STREAMED_TILES = 48


@attrs.frozen
class _Packing:
    """The plain panels, for blocks that must be recomputed, the transformed ones, and `Limits`."""

    panels: Panels
    tile: int

    @property
    def shape(self) -> Shape:
        return self.panels.shape

    @property
    def dtype(self) -> str:
        return self.panels.dtype

    @property
    def transformed_size(self) -> int:
        return self.panels.size // 9 * (self.tile + 2) ** 2

    @property
    def size(self) -> int:
        return self.panels.size + self.transformed_size + limits.HEADER_VALUES

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        panels = self.panels
        panels.pack(weights, packed, threads)
        _transformer(self, threads)(packed)
        packed[-limits.HEADER_VALUES :][:3] = limits.Limits.of(weights, packed.dtype)


@functools.lru_cache(maxsize=48)
def _transformer(packing: _Packing, threads: int) -> Run:
    """The program that fills in the transformed weights. Single calls run it each time."""
    panels, spec = packing.panels, TransformWeights(packing.panels.isa, packing.tile)
    values = {"ic": packing.shape[2], "padded_oc": panels.padded_oc, "width": panels.width}
    sharing = (panels.count, min(threads, panels.count))
    like = np.empty(0, np.float32)
    return loaded_launch(lambda packed: Launch(spec, {"weights": packed}, values, *sharing), like)


def _tile_count(extent: Shape, tile: int) -> int:
    return extent[0] * ceil_div(extent[2], tile) * ceil_div(extent[3], tile)


def _cut(
    packing: _Packing | IntegerPacking, rows: int, l2_bytes: int, extent: Shape, threads: int
) -> Tasks:
    count = _tile_count(extent, packing.tile)
    panels, positions = packing.panels, (packing.tile + 2) ** 2
    stride = spread_stride(ceil_div(packing.shape[2], panels.product.terms))
    tile_bytes = 4 * positions * (stride + panels.width)
    most = (l2_bytes * 9 // 10 - 4 * packing.transformed_size) // tile_bytes
    if most < _MIN_RESIDENT_TILES:
        most = max(_MIN_STREAMED_TILES, l2_bytes * 2 // 3 // tile_bytes)
    row_tiles = max(1, ceil_div(count, rows))
    tile_blocks = ceil_div(row_tiles, max(1, min(most, 2 * _MIN_STREAMED_TILES) // rows))
    # Splitting panels repeats the source's transform, but splitting tiles repeats the weights.
    if tile_blocks >= threads or panels.count == 1:
        tile_blocks = min(row_tiles, round_up(tile_blocks, threads))
    block = ceil_div(row_tiles, tile_blocks)
    tile_blocks = ceil_div(row_tiles, block)
    splits = min(
        range(1, min(panels.count, threads) + 1),
        key=lambda n: ceil_div(tile_blocks * n, threads) * (ceil_div(panels.count, n) + 0.3),
    )
    block_panels = ceil_div(panels.count, splits)
    task_bytes = block * rows * tile_bytes + 4 * (stride + 32 * positions)
    task_bytes += block * rows * (4 * panels.width + 8)
    values = {
        "tiles": count,
        "block_tiles": block * rows,
        "tile_blocks": tile_blocks,
        "block_panels": block_panels,
    }
    return Tasks(tile_blocks * ceil_div(panels.count, block_panels), task_bytes, values)


def generated_conf(p: Convolution, target: Target, isa: Isa, tile: int) -> Conf:
    packing: _Packing | IntegerPacking
    kernel: type[Convolve]
    if p.is_integer:
        panels = Panels.of((1, p.oc, p.ic, 1, 4, 4), isa, pairs_for(isa), 16, p.ic)
        packing, kernel = IntegerPacking(panels), IntegerConvolve
        packing_work = Work(numpy_bytes=40 * p.weights_elements, calls=60)
    else:
        panels = Panels.of(p.weights_shape, isa, FLOATS, p.taps, p.ic)
        packing, kernel = _Packing(panels, tile), Convolve
        packing_work = Work(bytes=7 * packing.size, threads=target.threads, calls=24)
    count = _tile_count(p.extent, tile)
    rows = choose_rows(isa, panels.vectors, count)
    cut = functools.partial(_cut, packing, rows, target.l2_bytes)
    tasks = cut(p.extent, target.threads)
    block, tile_blocks = tasks.values["block_tiles"], tasks.values["tile_blocks"]
    micro = micro_kernel(
        isa, panels.product, rows, panels.vectors, 1, p.ic, block // rows, target.l2_bytes
    )
    if not p.is_integer:
        micro = attrs.evolve(micro, chunk=min(micro.chunk, limits.LONGEST_RUNNING_SUM))
    epilogue, positions = VectorEpilogue.of(p), (tile + 2) ** 2
    products = micro.run * panels.padded_oc * micro.time_per_product(panels.vectors)
    transforms = (
        14 * round_up(micro.run, isa.lanes) * (tasks.count // tile_blocks) + 16 * panels.padded_oc
    )
    resident = 4 * packing.transformed_size < target.l2_bytes * 3 // 4
    streamed = 0 if resident else 4 * packing.transformed_size * tile_blocks
    flops = (
        2 * round_up(count, rows) * positions * (products + transforms)
        + 2 * epilogue.operations * p.dst_elements
    )
    return Conf(
        summary=f"F({tile},3) in blocks of {block} tiles"
        + (f", {panels.product}" if p.is_integer else ""),
        executor=GeneratedExecutor(kernel(Source.of(p), panels, tile, micro, epilogue), cut),
        packing=packing,
        packing_work=packing_work,
        work=Work(
            flops=flops,
            bytes=target.waiting_bytes(p.data_bytes) + 0.6 * streamed,
            threads=useful_threads(tasks.count, target.threads),
        ),
        band_multiple=(1, tile, tile),
    )
