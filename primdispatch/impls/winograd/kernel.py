"""The fused Winograd kernel. A task transforms a block of tiles, and then, panel by panel,
multiplies them and transforms the products back while they are still in cache.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from primdispatch.backends.cpu.jit.builder import Builder, Lanes, Var
from primdispatch.backends.cpu.jit.values import Index, Int, Ptr, Words
from primdispatch.backends.cpu.jit.vectors import Vec
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.microkernel import MicroKernel, Sums
from primdispatch.backends.cpu.kernels.panels import Panels
from primdispatch.backends.cpu.kernels.source import Reader, Source
from primdispatch.backends.cpu.kernels.tasks import positions_from
from primdispatch.core.counting import LINE_FLOATS, round_up
from primdispatch.core.types import F32
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.impls.winograd.guard import Guard, mend
from primdispatch.impls.winograd.transforms import transforms


def spread_stride(words: int) -> int:
    """Between the tiles of one position. Strides of whole pages would share one cache set."""
    return round_up(words, LINE_FLOATS) if words % 256 else words + LINE_FLOATS


def _combine(coefficients: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    terms = [(c, v) for c, v in zip(coefficients, vectors, strict=True) if abs(c) > 1e-12]
    (scale, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for coefficient, vector in others:
        total = vector.fma(coefficient, total)
    return total


def _evaluate(matrix: Array, vectors: Sequence[Vec]) -> list[Vec]:
    """matrix @ vectors. The rows of the points p and -p share their even and odd parts."""
    results = [_combine(matrix[0].tolist(), vectors)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        even, odd = (plus + minus) / 2, (plus - minus) / 2
        scale = float(odd[np.flatnonzero(abs(odd) > 1e-12)[-1]])
        shared, differing = (
            _combine(even.tolist(), vectors),
            _combine((odd / scale).tolist(), vectors),
        )
        results += [differing.fma(scale, shared), differing.fma(-scale, shared)]
    return [*results, _combine(matrix[-1].tolist(), vectors)]


def _gather(matrix: Array, vectors: Sequence[Vec]) -> list[Vec]:
    """matrix @ vectors, where it is the columns that come in such pairs."""
    mixed, matrix = list(vectors), matrix.copy()
    for n in range(1, len(vectors) - 1, 2):
        mixed[n : n + 2] = vectors[n] + vectors[n + 1], vectors[n] - vectors[n + 1]
        matrix[:, n : n + 2] = matrix[:, n : n + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_combine(row.tolist(), mixed) for row in matrix]


@attrs.frozen
class TransformWeights:
    """One panel, from [tap][ic][channel] to [position][ic][channel]."""

    isa: Isa
    tile: int

    def emit(self, k: Builder) -> None:
        ic, padded_oc, side = k.arg("ic"), k.arg("padded_oc"), self.tile + 2
        first = k.index * k.arg("width")
        step = (padded_oc - first).at_most(k.arg("width")) * ic
        plain = k.array("weights") + first * ic * 9
        spread = k.array("weights") + (padded_oc * 9 + first * side**2) * ic
        matrix = transforms(self.tile).weights
        # One row of positions at a time: all at once would write to more pages than the TLB holds.
        for row in range(side):
            with k.loop(step, step=k.lanes) as at:
                taps = [
                    [k.load(plain + (step * (3 * y + x) + at)) for y in range(3)] for x in range(3)
                ]
                mixed = [_combine(matrix[row].tolist(), column) for column in taps]
                for column, vector in enumerate(_evaluate(matrix, mixed)):
                    k.store(spread + (step * (row * side + column) + at), vector)


@attrs.frozen
class Convolve:
    source: Source
    panels: Panels
    tile: int
    micro: MicroKernel
    epilogue: VectorEpilogue

    @property
    def isa(self) -> Isa:
        return self.panels.isa

    def task(self, k: Builder) -> "Task":
        return Task(k, self)

    def emit(self, k: Builder) -> None:
        task = self.task(k)
        task.transform_source()
        first = k.index // k.arg("tile_blocks") * k.arg("block_panels")
        for channel, channels in self.panels.each(k, first, first + k.arg("block_panels")):
            task.multiply(channel, round_up(channels, k.lanes))
            task.transform_back(channel, channels)


class Task:
    """Scratch holds a run of zeros, `spread` [position][tile][ic], `products` [tile][position][oc]
    for one panel, the micro-kernel's partial sums, and the guard's verdict on each tile.
    """

    plain_panels = 1  # that come before the transformed weights

    def __init__(self, k: Builder, spec: Convolve) -> None:
        self.k, self.spec, self.reader = k, spec, Reader(k, spec.source)
        self.ic, self.side = spec.panels.shape[2], spec.tile + 2
        block, rows = k.arg("block_tiles"), spec.micro.rows
        self.first = k.index % k.arg("tile_blocks") * block
        self.count = (k.arg("tiles") - self.first).at_most(block)
        self.row_tiles = (self.count + (rows - 1)) // rows
        self.stride = spread_stride(spec.micro.run)
        self.position_stride = (
            block * self.stride // (2 * LINE_FLOATS) * (2 * LINE_FLOATS) + LINE_FLOATS
        )
        self.zeros = self.reader.padding(k.scratch, self.stride * spec.micro.product.terms)
        self.spread = k.scratch + self.stride
        self.products = self.spread + self.position_stride * self.side**2
        self.partial = self.products + block * (self.side**2 * spec.panels.width)
        self.verdicts = (self.partial + block * spec.panels.width).words()

    @contextlib.contextmanager
    def tiles(self) -> Iterator[tuple[Int, Int, Int, Int]]:
        """A loop that gives each tile's index in the block, its image and its first output."""
        k, tile = self.k, self.spec.tile
        sizes = [(k.arg(f"out_{axis}") + (tile - 1)) // tile for axis in "wh"]
        position, advance = positions_from(k, self.first, sizes)
        with k.loop(self.count) as index:
            column, row, image = (at.get() for at in position)
            yield index, image, row * tile, column * tile
            advance()

    def _source_pixels(self, image: Int, y: Int, xs: Sequence[Int]) -> list[Ptr]:
        """Coordinates count from the start of the padding, which reads as zeros."""
        k = self.k
        y, width = y - k.arg("pad_h"), k.arg("in_w")
        row = self.reader.array + (image * k.arg("in_h") + y) * width * self.ic
        width = k.select(y.within(k.arg("in_h")), width, k.integer(0))
        cells = (x - k.arg("pad_w") for x in xs)
        return [k.select(x.within(width), row + x * self.ic, self.zeros) for x in cells]

    def transform_source(self) -> None:
        k, side = self.k, self.side
        table = k.stack(side**2).words()
        with self.tiles() as (index, image, y, x):
            with k.loop(side) as row:
                pixels = self._source_pixels(image, y + row, [x + n for n in range(side)])
                for column, pixel in enumerate(pixels):
                    k.store_word(table + (row * side + column), pixel)
            self.transform_tile(table, index, y, x)
        # The micro-kernel takes whole tiles of rows, and stale scratch might hold subnormals.
        with k.loop(side**2) as position:
            start = self.spread + position * self.position_stride
            stop = self.row_tiles * (self.spec.micro.rows * self.stride)
            with k.loop(stop, self.count * self.stride, k.lanes) as at:
                k.store(start + at, k.zero)

    def transform_tile(self, table: Words, index: Int, y: Int, x: Int) -> None:
        """Transform the pixels in `table`, and judge them."""
        k, tile, target = self.k, self.spec.tile, self.spread + index * self.stride
        limits = k.array("weights") + self.spec.panels.size // 9 * (9 + self.side**2)
        guard = Guard(k, limits, tile, self.ic, self.reader.dtype)
        if self.reader.array.itemsize < k.isa.narrowest_mask:
            for first, count in k.pieces(self.ic, k.lanes):
                self._transform_channels(table, first, count, target + first, guard)
        else:
            with k.loop(self.ic, step=k.lanes) as channel:  # a second copy would be slow to compile
                lanes = k.first_lanes(self.ic - channel) if self.ic % k.lanes else None
                self._transform_channels(table, channel, lanes, target + channel, guard)
        rows, columns = (k.arg("out_h") - y).at_most(tile), (k.arg("out_w") - x).at_most(tile)
        k.store_word(self.verdicts + index, guard.verdict(table, rows, columns))

    def _transform_channels(
        self, table: Words, channel: Index, lanes: Lanes, target: Ptr, guard: Guard
    ) -> None:
        k, side, matrix = self.k, self.side, transforms(self.spec.tile).source
        half = k.stack(side**2)
        for row in range(side):
            starts = (k.load_pointer(table + (row * side + n)) for n in range(side))
            pixels = [start.typed(self.reader.dtype) + channel for start in starts]
            for pixel in pixels[2:]:  # the next tile's
                k.prefetch(pixel + self.spec.tile * self.ic, level=2)
            values = [k.load(at, lanes) for at in pixels]
            guard.watch(row, values)
            for n, vector in enumerate(_evaluate(matrix, values)):
                k.store(half + (n * side + row) * k.lanes, vector)
        with k.loop(side) as column:
            mixed = [k.load(half + (column * side + row) * k.lanes) for row in range(side)]
            top = target + column * self.position_stride
            for row, vector in enumerate(_evaluate(matrix, mixed)):
                k.store(top + self.position_stride * (row * side), vector)

    def multiply(self, channel: Index, width: int) -> None:
        k, positions, rows = self.k, self.side**2, self.spec.micro.rows
        start, depth = self.plain_panels * self.spec.panels.size, self.spec.micro.run
        panel = k.array("weights") + (start + channel * (positions * depth))
        with k.loop(positions) as position:

            def rows_of(tile: Int, tap: Int) -> list[Ptr]:
                corner = self.spread + (
                    position * self.position_stride + tile * (rows * self.stride)
                )
                return [corner + row * self.stride for row in range(rows)]

            def finish(tile: Int, sums: Sums) -> None:
                corner = self.products + (tile * (rows * positions) + position) * width
                for row, vectors in enumerate(sums):
                    for n, vector in enumerate(vectors):
                        k.store(corner + (row * positions * width + n * k.lanes), vector)

            weights = panel + position * (depth * width)
            vectors = width // k.lanes
            self.spec.micro.sweep(
                k, vectors, weights, self.row_tiles, self.partial, rows_of, finish
            )

    def transform_back(self, channel: Index, channels: int) -> None:
        k, side, tile = self.k, self.side, self.spec.tile
        matrix, width = transforms(tile).sums, round_up(channels, k.lanes)
        half, oc = k.stack(tile * side), self.spec.panels.oc
        dst = k.array("dst", self.spec.epilogue.dtype)
        with self.tiles() as (index, image, y, x), k.loop(width, step=k.lanes) as at:
            lanes: Lanes = k.first_lanes(channels - at) if channels < width else None
            products = self.products + (index * (side**2 * width) + at)
            for column in range(side):
                vectors = [k.load(products + (n * side + column) * width) for n in range(side)]
                for n, vector in enumerate(_gather(matrix, vectors)):
                    k.store(half + (n * side + column) * k.lanes, vector)

            with k.loop((k.arg("out_h") - y).at_most(tile)) as row:
                mixed = [k.load(half + (row * side + column) * k.lanes) for column in range(side)]
                sums = [Var(vector) for vector in _gather(matrix, mixed)]
                panel = k.array("weights") + (channel * (9 * self.ic) + at)
                direct = functools.partial(self._recompute, sums, panel, width, image, y + row, x)
                mend(k, sums, k.load_int(self.verdicts + index), direct)
                pixel = ((image * k.arg("out_h") + y + row) * k.arg("out_w") + x) * oc
                for n, result in enumerate(sums):
                    with k.when(x + n < k.arg("out_w")):
                        k.prefetch(dst + (pixel + (n + tile) * oc + channel + at), level=2)
                        self.spec.epilogue.store_channels(
                            k, result.get(), pixel + n * oc, channel + at, lanes
                        )

    def _recompute(
        self, sums: list[Var[Vec]], panel: Ptr, width: int, image: Int, y: Int, x: Int
    ) -> None:
        """One row of a tile's outputs, from the definition."""
        k = self.k
        for total in sums:
            total.set(k.zero)
        with k.loop(3) as ky, k.loop(3) as kx:
            pixels = self._source_pixels(image, y + ky, [x + kx + n for n in range(len(sums))])
            weights = panel + (ky * 3 + kx) * (self.ic * width)
            with k.loop(self.ic, step=F32.longest_running_sum) as first:
                subtotals = [Var(k.zero) for _ in sums]
                with k.loop((first + F32.longest_running_sum).at_most(self.ic), first) as i:
                    weight = k.load(weights + i * width)
                    for subtotal, pixel in zip(subtotals, pixels, strict=True):
                        subtotal.set(k.broadcast(pixel + i).fma(weight, subtotal.get()))
                for total, subtotal in zip(sums, subtotals, strict=True):
                    total.set(total.get() + subtotal.get())
