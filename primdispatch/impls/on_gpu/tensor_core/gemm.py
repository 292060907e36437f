"""A layer as an implicit GEMM: rows are pixels, and columns are output channels."""

import functools
import math

import attrs

from primdispatch.core.counting import ceil_div, round_up
from primdispatch.gpu.layer import Axis, Layer
from primdispatch.gpu.rearrange import Blocks, Part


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
    rows: int  # of a tile
    columns: int
    depth: int  # of the reduction, in one step
    warps: int
    stages: int
    box: tuple[int, ...] | None = None  # (n, d, h, w) of a tile's rows, if TMA loads them
    copies_out: bool = False  # TMA stores them too
    swapped: bool = False  # the weights are the left factor, so the sums come transposed
    resident: int | None = None  # this many programs loop over the tiles; else each has its own
    starts_early: bool = False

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
    def packing(self) -> Blocks:
        stacks = dict(zip("dhw", self.stacks, strict=True))
        columns = [*(Part(a, 1, n) for a, n in stacks.items()), Part("o", aligned=self.depth)]
        *outer, inner = (Part(a, n) for a, n in stacks.items())
        inner = inner._replace(aligned=1 if self.merges_taps else self.depth)
        parts: list[Part | str] = ["g", *columns, *outer, inner, "i"]
        return Blocks.of(self.layer.weights_shape, self.layer.weights_dtype, parts)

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
