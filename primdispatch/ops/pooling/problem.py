"""The problem of a pooling."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, Self

import attrs
import numpy as np

from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Box
from primdispatch.core.strides import Shape
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.ops.fused import Fused
from primdispatch.ops.window import Triple, Windowed, by, triple


class Spans(NamedTuple):
    """For each output along one axis."""

    first: Array  # of the source's cells that it reads, which lie the dilation apart
    cells: Array  # how many
    counted: Array  # the same with any padding that an average counts


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class Pooling(Windowed, Fused):
    """Padding is no part of a maximum. A NaN in a window gives NaN."""

    operation = "pooling"
    channel_axis = 1

    kind: Literal["max", "average"]
    channels: int
    counts_padding: bool = False
    # Then output o reads from floor(o * in / out) up to ceil((o + 1) * in / out), and `kernel` is
    # the largest window.
    is_adaptive: bool = False
    # Of a band: the whole problem, and where in that its outputs and its source start.
    part_of: tuple[Pooling, Triple, Triple] | None = None

    @property
    def src_shape(self) -> Shape:
        return (self.batch, *self.in_size, self.channels)

    @property
    def out_channels(self) -> int:
        return self.channels

    @property
    def flops(self) -> int:
        return self.pixels * self.channels * self.taps

    @property
    def title(self) -> str:
        sizes = by((self.batch, self.channels, *self.spatial(self.in_size)))
        return f"{self.kind} of {sizes}, {self._window_fact()}"

    def window(self, axis: int, start: int, count: int) -> range:
        if not self.is_adaptive:
            return super().window(axis, start, count)
        size, outputs = self.in_size[axis], self.out_size[axis]
        return range(start * size // outputs, ceil_div((start + count) * size, outputs))

    def source_extent(self, extent: Shape) -> Shape:
        images, *cells = super().source_extent(extent)
        # An adaptive band that starts inside a cell may reach one further.
        return (images, *(min(n + 1, size) for n, size in zip(cells, self.in_size, strict=True)))

    def cut(self, start: Shape, extent: Shape) -> tuple[Box, Self]:
        box, band = super().cut(start, extent)
        origin = triple(cells.start for cells in box[1:])
        return box, attrs.evolve(band, part_of=(self, triple(start[1:]), origin))

    def spans(self, axis: int) -> Spans:
        if self.part_of:
            whole, start, origin = self.part_of
            outputs = start[axis] + np.arange(self.out_size[axis])
            spans = whole._spans_of(axis, outputs)
            return spans._replace(first=np.maximum(spans.first - origin[axis], 0))
        return self._spans_of(axis, np.arange(self.out_size[axis]))

    def _spans_of(self, axis: int, outputs: Array) -> Spans:
        size, step = self.in_size[axis], self.dilation[axis]
        if self.is_adaptive:
            first = outputs * size // self.out_size[axis]
            cells = -(-(outputs + 1) * size // self.out_size[axis]) - first
            return Spans(first, cells, cells)
        start = outputs * self.strides[axis] - self.pad_l[axis]

        def taps_before(cell: int) -> Array:
            return np.asarray(np.clip(-((start - cell) // step), 0, self.kernel[axis]))

        cells = taps_before(size) - taps_before(0)
        counted = taps_before(size + self.pad_r[axis]) if self.counts_padding else cells
        return Spans(np.where(cells, start + taps_before(0) * step, 0), cells, counted)

    def facts(self, attr: Attr, conf: Conf | None) -> dict[str, str]:
        src, dst = (
            f"{tensor.dtype} {by((self.batch, self.channels, *self.spatial(size)))} {tensor.tag}"
            for tensor, size in ((self.src, self.in_size), (self.dst, self.out_size))
        )
        values = self.channels * self.pixels * math.prod(self.kernel)
        return {
            "src": src,
            "dst": dst,
            "window": self._window_fact(),
            "fused": self.fused_fact(attr),
            "work": f"{values / 1e6:,.1f} million values in {self.arithmetic.name}",
        }

    def _window_fact(self) -> str:
        if self.is_adaptive:
            return f"adaptive, to {by(self.spatial(self.out_size))}"
        return self.window_fact() + (", which counts" if self.counts_padding else "")
