"""The algorithms that run on the register-tiled kernel."""

from collections.abc import Iterator

import attrs

from primdispatch.core.counting import ceil_div, round_up
from primdispatch.core.problem import Problem
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import itemsize
from primdispatch.gpu.conf import GpuConf, power_of_two
from primdispatch.gpu.layer import Layer
from primdispatch.host.gpu import Gpu
from primdispatch.impls.on_gpu.tiles import BLOCK, Tiles

_LANES = 128
_ACROSS = 8  # so that a warp's loads touch about as many lines of weights as of the source
_BUSY_LANES = 256  # on each unit, to hide the latency of memory
_FEW_ROWS = 4


def _tiles(layer: Layer, name: str, gpu: Gpu, most_pixels: int) -> Tiles:
    """The largest tile that wastes little and still gives every unit enough work items."""
    width, blocks = layer.axes[2].positions, 2 - ceil_div(layer.oc, BLOCK) % 2
    choices = [
        Tiles(layer, name, pixels, blocks, 1, 1)
        for pixels in (4, 2, 1)
        if pixels <= most_pixels and round_up(width, pixels) <= 1.15 * width
    ]
    enough = gpu.units * _BUSY_LANES
    tiles = next((t for t in choices if t.rows * t.columns >= enough), choices[-1])
    lanes = gpu.lanes(_LANES)
    across = min(power_of_two(tiles.columns), _ACROSS, lanes)
    if tiles.columns % across and tiles.columns <= min(2 * _ACROSS, lanes):
        across = tiles.columns
    return attrs.evolve(tiles, across=across, down=min(lanes // across, tiles.rows) or 1)


def _conf(p: Problem, gpu: Gpu, tiles: Tiles, *details: str) -> GpuConf:
    run = BLOCK * tiles.blocks
    size = [tiles.across, tiles.down] + [tiles.shares] * (tiles.shares > 1)
    summary = (
        f"{tiles.pixels} pixel{'s' * (tiles.pixels > 1)} x {run} channels a work item",
        f"work group {'x'.join(map(str, size))}",
        *details,
    )
    # Loads set the pace, so the rate follows the multiply-adds that each one feeds.
    reuse = tiles.pixels * run / (tiles.pixels + run)
    filled = min(1, max(1, tiles.rows) * tiles.columns * tiles.shares / (gpu.units * _BUSY_LANES))
    speed = reuse / 8 * p.oc / round_up(p.oc, BLOCK) * (4 if tiles.uses_dot else 1) * filled
    return GpuConf(
        summary=", ".join(summary),
        executor=tiles,
        packing=tiles.packing,
        layer=tiles.layer,
        gpu=gpu,
        speed=speed,
    )


def direct(p: Problem, gpu: Gpu) -> GpuConf:
    """Any convolution or deconvolution."""
    tiles = _tiles(Layer.of(p).flattened(), "direct", gpu, most_pixels=4)
    taps = "taps from a table" if tiles.uses_table else "taps in loops"
    details = [taps] * (p.taps > 1) + [f"{tiles.layer.phases} phases"] * (tiles.layer.phases > 1)
    return _conf(p, gpu, tiles, *details)


def _window_refusals(p: Problem) -> Iterator[Reason]:
    ones = (1,) * p.rank
    for code, values in (("kernel", p.kernel), ("strides", p.strides), ("dilation", p.dilation)):
        if p.spatial(values) != ones:
            yield unsupported(code, p.spatial(values), ones)
    if any(p.pad_l) or any(p.pad_r):
        padding = tuple(zip(p.spatial(p.pad_l), p.spatial(p.pad_r), strict=True))
        yield unsupported("padding", padding, 0)


def pointwise(p: Problem, gpu: Gpu) -> GpuConf | Refusal:
    """1x1 convolution and matmul: the pixels are the rows of one matrix."""
    if reasons := tuple(_window_refusals(p)):
        return reasons
    # With few channels, four pixels of f32 are too far apart for a warp's stores to merge.
    most = 2 if itemsize(p.src.dtype) == 4 and p.ic < 32 else 4
    return _conf(p, gpu, _tiles(Layer.of(p).flattened(), "pointwise", gpu, most))


def gemv(p: Problem, gpu: Gpu) -> GpuConf | Refusal:
    """A few rows times a matrix: the items of a work group share each sum, to keep all busy."""
    layer = Layer.of(p).flattened()
    rows = layer.positions // (layer.images if layer.weights_per_image else 1)
    reasons = list(_window_refusals(p))
    if rows > _FEW_ROWS:
        reasons.append(unsupported("rows", rows, f"at most {_FEW_ROWS}"))
    if reasons:
        return tuple(reasons)
    tiles = Tiles(layer, "gemv", min(layer.axes[2].positions, _FEW_ROWS), 1, 1, 1)
    lanes = gpu.lanes(min(2 * _LANES, gpu.shared_bytes // (4 * BLOCK * tiles.pixels)))
    across = min(power_of_two(tiles.columns), BLOCK, lanes)
    shares = min(lanes // across, power_of_two(ceil_div(p.ic, 4 * BLOCK)))
    return _conf(p, gpu, attrs.evolve(tiles, across=across, shares=shares))
