"""A layer as an implicit GEMM: rows are pixels, and columns are output channels."""

import functools
import math

import attrs

from primdispatch.backends.gpu.layer import Axis, Layer
from primdispatch.backends.gpu.rearrange import Blocks, Part
from primdispatch.backends.gpu.split import Split, split_error
from primdispatch.core.counting import ceil_div, round_up
from primdispatch.core.types import WINDOW_TOLERANCE
from primdispatch.host.gpu import Gpu

HOPPER = 90
# Tensor cores truncate as they add, so each term can cost this share of the sum. Hopper cuts 16
# products to 25 bits below the sum's first, and then their sum to 23. Ampere cuts 8 to 24 bits.
_HOPPER_LOSS, _AMPERE_LOSS = 2**-25 + 2**-23 / 16, 2**-24 + 2**-23 / 8
_WARPS_AT_ONCE = 8  # on a multiprocessor, however many registers they take
_SUBTOTALS_LOSS = 4e-6  # set aside for adding them up


def stacked_phases(axis: Axis) -> int:
    """Phases that read the same cells become more columns of one product."""
    return (
        axis.stride if axis.transposed and axis.dilation == 1 and not axis.taps % axis.stride else 1
    )


def product_axis(axis: Axis) -> Axis:
    """What is left of an axis once its phases are stacked: a convolution that reads backwards."""
    stack = stacked_phases(axis)
    if stack == 1:
        return axis
    positions = ceil_div(axis.outputs + axis.pad % stack, stack)
    return Axis(axis.size, positions, axis.taps // stack, 1, -1, -(axis.pad // stack))


@attrs.frozen(kw_only=True)
class ImplicitGemm:
    layer: Layer
    gpu: Gpu
    rows: int  # of a tile
    columns: int
    depth: int  # of the reduction, in one step
    warps: int
    stages: int
    box: tuple[int, ...] | None = None  # (n, d, h, w) of a tile's rows, if TMA loads them
    copies_out: bool = False  # TMA stores them too
    swapped: bool = False  # the weights are the left factor, so the sums come transposed
    resident: int | None = None  # this many programs loop over the tiles; else each has its own
    src_channels: int | None = None  # if the last group lacks some, which TMA then reads as zeros

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return [product_axis(axis) for axis in self.layer.axes]

    @functools.cached_property
    def stacks(self) -> list[int]:
        return [stacked_phases(axis) for axis in self.layer.axes]

    @property
    def all_columns(self) -> int:
        return self.layer.oc * math.prod(self.stacks)

    @property
    def merges_taps(self) -> bool:
        """Whether a step runs on from one tap's channels into the next's."""
        regular = not any(axis.transposed for axis in self.axes)
        return not self.box and regular and self.layer.ic % self.depth != 0

    @property
    def tap_length(self) -> int:
        return self.layer.ic if self.merges_taps else round_up(self.layer.ic, self.depth)

    @property
    def length(self) -> int:
        """Of one column's packed weights."""
        return round_up(self.tap_length * math.prod(axis.taps for axis in self.axes), self.depth)

    @property
    def splits_weights(self) -> bool:
        return self.layer.weights_dtype != self.layer.src_dtype

    @property
    def parts_at_once(self) -> int:
        """Of the weights, that each step loads and multiplies."""
        return 2 if self.splits_weights else 1

    @property
    def steps(self) -> int:
        """Of the longest sum. A deconvolution's phase may meet only some of the taps."""
        if self.merges_taps:
            return self.length // self.depth
        return self.tap_length // self.depth * math.prod(axis.most_taps for axis in self.axes)

    @property
    def longest_run(self) -> int:
        """The terms that tensor cores can add within the promised error, whatever their values."""
        if self.layer.src_dtype == "f32":  # `fpmath` has waived the promise
            return self.length
        allowed = WINDOW_TOLERANCE["f32"] - _SUBTOTALS_LOSS
        if self.splits_weights:
            allowed -= split_error(self.layer.src_dtype)
        return int(allowed / (_HOPPER_LOSS if self.gpu.capability == HOPPER else _AMPERE_LOSS))

    @property
    def subtotals(self) -> int:
        """The pieces that each sum is cut into. Equal ones are best, if a few more give those."""
        fewest = ceil_div(self.steps, self.longest_run // self.depth)
        return next((n for n in range(fewest, 2 * fewest + 1) if not self.steps % n), fewest)

    @property
    def subtotal_steps(self) -> int:
        return ceil_div(self.steps, self.subtotals)

    @property
    def accumulators(self) -> int:
        """For each output: those of a run, and a total if there can be several runs."""
        return self.parts_at_once + 1 if self.splits_weights or self.subtotals > 1 else 1

    @property
    def packing(self) -> Blocks | Split:
        stacks = dict(zip("dhw", self.stacks, strict=True))
        columns = [*(Part(a, 1, n) for a, n in stacks.items()), Part("o", aligned=self.depth)]
        *outer, inner = (Part(a, n) for a, n in stacks.items())
        inner = inner._replace(aligned=1 if self.merges_taps else self.depth)
        parts: list[Part | str] = ["g", *columns, *outer, inner, "i"]
        blocks = Blocks.of(self.layer.weights_shape, self.layer.src_dtype, parts)
        return Split(blocks) if self.splits_weights else blocks

    @property
    def extent(self) -> tuple[int, ...]:
        return (self.layer.images, *(axis.positions for axis in self.axes))

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """Of the tiles along each axis. Those that read the same pixels are neighbours."""
        layer = self.layer
        counts = {"tile_column": ceil_div(self.all_columns, self.columns), "group": layer.groups}
        counts |= {f"phase_{a}": axis.phases for a, axis in zip("zyx", self.axes, strict=True)}
        if self.box:
            along = zip("nzyx", self.extent, self.box, strict=True)
            return counts | {f"tile_{a}": ceil_div(n, box) for a, n, box in reversed(list(along))}
        images = layer.images if layer.weights_per_image else 1
        rows = math.prod(self.extent) // images
        return counts | {"tile_row": ceil_div(rows, self.rows), "tile_n": images}

    @property
    def tiles(self) -> int:
        return math.prod(self.counts.values())

    @property
    def programs(self) -> int:
        return min(self.resident or self.tiles, self.tiles)

    @property
    def is_one_wave(self) -> bool:
        """Whether all tiles run at once, so that nothing hides a wait, and registers are spare."""
        return self.programs == self.tiles <= _WARPS_AT_ONCE // self.warps * self.gpu.units
