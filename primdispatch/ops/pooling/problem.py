"""The problem of a pooling."""

from __future__ import annotations

from typing import Literal, NamedTuple

import attrs
import numpy as np

from primdispatch.core.counting import ceil_div
from primdispatch.core.strides import Shape
from primdispatch.desc.dtypes import Array
from primdispatch.ops.images import PerChannel
from primdispatch.ops.window import by


class Spans(NamedTuple):
    """For each output along one axis."""

    first: Array  # of the source's cells that it reads, which lie the dilation apart
    cells: Array  # how many
    counted: Array  # the same with any padding that an average counts


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class Pooling(PerChannel):
    """Padding is no part of a maximum. A NaN in a window gives NaN."""

    operation = "pooling"

    kind: Literal["max", "average"]
    counts_padding: bool = False
    # Then output o reads from floor(o * in / out) up to ceil((o + 1) * in / out), and `kernel` is
    # the largest window.
    is_adaptive: bool = False

    @property
    def flops(self) -> int:
        return self.pixels * self.channels * self.taps

    @property
    def title(self) -> str:
        return f"{self.kind} of {self.shown(self.in_size)}, {self._window_fact()}"

    def window(self, axis: int, start: int, count: int) -> range:
        if not self.is_adaptive:
            return super().window(axis, start, count)
        size, outputs = self.in_size[axis], self.out_size[axis]
        return range(start * size // outputs, ceil_div((start + count) * size, outputs))

    def source_extent(self, extent: Shape) -> Shape:
        images, *cells = super().source_extent(extent)
        # An adaptive band that starts inside a cell may reach one further.
        return (images, *(min(n + 1, size) for n, size in zip(cells, self.in_size, strict=True)))

    def spans(self, axis: int) -> Spans:
        whole, outputs, origin = self.place(axis)
        spans = whole._spans_of(axis, outputs)
        return spans._replace(first=np.maximum(spans.first - origin, 0))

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

    def _window_fact(self) -> str:
        if self.is_adaptive:
            return f"adaptive, to {by(self.spatial(self.out_size))}"
        return self.window_fact() + (", which counts" if self.counts_padding else "")
