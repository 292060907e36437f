"""F(2,3) for 8-bit data, exactly.

With the weights' transform doubled, every coefficient is an integer and both transformed factors
fit s16. Sums may wrap around on the way; what comes back is four times the result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import attrs
import numpy as np

from primdispatch.backends.cpu.jit.builder import Builder
from primdispatch.backends.cpu.jit.values import Index, Int, Words
from primdispatch.backends.cpu.jit.vectors import IntVec, Vector
from primdispatch.backends.cpu.kernels.panels import Panels
from primdispatch.core.counting import round_up
from primdispatch.core.strides import Shape
from primdispatch.core.types import S32_MAX
from primdispatch.desc.dtypes import Array
from primdispatch.impls.winograd.kernel import Convolve, Task

T = TypeVar("T")

TILE = 2
LARGEST_SUM = S32_MAX // 4


def _both_axes(transform: Callable[[Sequence[T]], list[T]], square: list[list[T]]) -> list[list[T]]:
    columns = zip(*map(transform, square), strict=True)
    return list(map(list, zip(*map(transform, columns), strict=True)))


def _weights(g: Sequence[Array]) -> list[Array]:
    return [2 * g[0], g[0] + g[1] + g[2], g[0] - g[1] + g[2], 2 * g[2]]


def _source(d: Sequence[Vector]) -> list[Vector]:
    steps = (("sub", 0, 2), ("add", 1, 2), ("sub", 2, 1), ("sub", 1, 3))
    return [d[a].apply(operation, d[b]) for operation, a, b in steps]


def _sums(m: Sequence[IntVec]) -> list[IntVec]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


@attrs.frozen
class IntegerPacking:
    panels: Panels  # of the 4x4 transformed weights
    tile: int = TILE
    dtype: str = "s32"

    @property
    def shape(self) -> Shape:
        return (*self.panels.shape[:4], 3, 3)

    @property
    def size(self) -> int:
        return self.panels.size

    transformed_size = size

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        taps = [
            [weights[0, :, :, 0, y, x].T.astype(np.int16, "C") for x in range(3)] for y in range(3)
        ]
        spread = np.array(_both_axes(_weights, taps))
        self.panels.pack(spread[None, None].transpose(0, 5, 4, 1, 2, 3), packed, threads)


@attrs.frozen
class IntegerConvolve(Convolve):
    def task(self, k: Builder) -> Task:
        return _IntegerTask(k, self)


class _IntegerTask(Task):
    plain_panels = 0

    def transform_tile(self, table: Words, index: Int, y: Int, x: Int) -> None:
        target = self.spread + index * self.stride
        k, load = self.k, self.spec.micro.product.loader(self.k, self.reader)
        for channel, count in k.pieces(self.ic, 2 * k.lanes):

            def pixels(row: int, channel: Index = channel, count: int = count) -> Iterator[Vector]:
                for column in range(4):
                    start = k.load_pointer(table + (4 * row + column)).typed(self.reader.dtype)
                    yield load(start + channel, count)

            square = _both_axes(_source, [list(pixels(row)) for row in range(4)])
            for position, vector in enumerate(vector for row in square for vector in row):
                k.store_raw(
                    (target + self.position_stride * position).typed("s16") + channel, vector
                )

    def transform_back(self, channel: Index, channels: int) -> None:
        k, width, oc = self.k, round_up(channels, self.k.lanes), self.spec.panels.oc
        with self.tiles() as (index, image, y, x):
            for at, lanes in k.pieces(channels, k.lanes):
                corner = self.products + (index * (16 * width) + at)
                products = [
                    [k.load(corner + (4 * row + column) * width).bits() for column in range(4)]
                    for row in range(4)
                ]
                for dy, row in enumerate(_both_axes(_sums, products)):
                    line = (image * k.arg("out_h") + y + dy) * k.arg("out_w") + x
                    for dx, sums in enumerate(row):
                        with k.when((y + dy < k.arg("out_h")) & (x + dx < k.arg("out_w"))):
                            pixel = (line + dx) * oc
                            self.spec.epilogue.store_channels(
                                k, sums >> 2, pixel, channel + at, lanes
                            )
