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
_ACROSS = 8  # work items whose 16-byte loads of weights make up one cache line
_BUSY_LANES = 256  # on each unit, to hide the latency of memory
_FEW_ROWS = 4


def _tiles(layer: Layer, name: str, gpu: Gpu) -> Tiles:
    """The largest tile that wastes little and still gives every unit enough work items."""
    width, blocks = layer.axes[2].positions, 2 - ceil_div(layer.oc, BLOCK) % 2
    choices = [
        Tiles(layer, name, pixels, blocks, 1, 1)
        for pixels in (4, 2, 1)
        if round_up(width, pixels) <= 1.15 * width
    ]
    lanes, columns = gpu.lanes(_LANES), choices[0].columns
    across = min(power_of_two(columns), _ACROSS, lanes)
    if columns % across and columns <= min(2 * _ACROSS, lanes):
        across = columns
    # Wider values take more loads, and so more work items to wait for them.
    enough = gpu.units * _BUSY_LANES * max(1, itemsize(layer.src_dtype) // 2)
    most = _most_shares(choices[0], lanes // across, gpu)
    tiles = next((t for t in choices if t.rows * columns * most >= enough), choices[-1])
    shares = min(most, power_of_two(ceil_div(enough, tiles.rows * columns)))
    down = min(lanes // (across * shares), tiles.rows)
    return attrs.evolve(tiles, across=across, down=down, shares=shares)


def _most_shares(tiles: Tiles, lanes: int, gpu: Gpu) -> int:
    """A work item's share of a sum is at least 16 channels, and the parts meet in local memory."""
    fits = 4 * tiles.pixels * tiles.run * gpu.lanes(2 * _LANES) <= gpu.shared_bytes
    return (
        power_of_two(min(lanes, tiles.layer.ic // 16) + 1) // 2
        if fits and tiles.layer.ic > 16
        else 1
    )


def _conf(p: Problem, gpu: Gpu, tiles: Tiles, *details: str) -> GpuConf:
    run = tiles.run
    size = [tiles.across, tiles.down] + [tiles.shares] * (tiles.shares > 1)
    summary = (
        f"{tiles.pixels} pixel{'s' * (tiles.pixels > 1)} x {run} channels a work item",
        f"work group {'x'.join(map(str, size))}",
        *details,
    )
    # Loads set the pace, so the rate follows the multiply-adds that each one feeds.
    reuse = tiles.pixels * run / (tiles.pixels + run)
    filled = min(1, tiles.rows * tiles.columns * tiles.shares / (gpu.units * _BUSY_LANES))
    speed = reuse / 6 * p.oc / round_up(p.oc, BLOCK) * (4 if tiles.uses_dot else 1) * filled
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
    tiles = _tiles(Layer.of(p).flattened(), "direct", gpu)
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
    return _conf(p, gpu, _tiles(Layer.of(p).flattened(), "pointwise", gpu))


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
    lanes = gpu.lanes(2 * _LANES)
    across = min(power_of_two(tiles.columns), BLOCK, lanes)
    shares = _most_shares(tiles, lanes // across, gpu)
    return _conf(p, gpu, attrs.evolve(tiles, across=across, shares=shares))
