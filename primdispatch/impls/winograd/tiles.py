"""Where a task's tiles lie in the source and in the destination."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primdispatch.backends.cpu.jit.builder import Builder, Var
from primdispatch.backends.cpu.jit.values import Flag, Index, Int, Ptr
from primdispatch.backends.cpu.kernels.interleaving import first_output
from primdispatch.backends.cpu.kernels.tasks import positions_from
from primdispatch.impls.winograd.forms import Form
from primdispatch.ops.window import Triple


@contextlib.contextmanager
def loops(k: Builder, stops: Sequence[Index], but: int | None = None) -> Iterator[list[Index]]:
    """A nest that gives an index below each stop. That of the axis `but` stays 0."""
    with contextlib.ExitStack() as nest:
        yield [
            0 if axis == but or stop == 1 else nest.enter_context(k.loop(stop))
            for axis, stop in enumerate(stops)
        ]


def flat(index: Sequence[Index], sizes: Sequence[Index]) -> Index:
    total: Index = 0
    for at, size in zip(index, sizes, strict=True):
        total = total * size + at
    return total


def along(index: Sequence[Index], axis: int, count: int) -> list[list[Index]]:
    """The indices of the line that goes through `index`."""
    return [[*index[:axis], n, *index[axis + 1 :]] for n in range(count)]


class Tile(NamedTuple):
    number: Int  # in the task's block
    image: Int
    first: list[Int]  # output
    counts: list[Index]  # of the outputs that exist


class Tiles:
    """`source` points at the group's first channel, and `zeros` stands in for the padding.

    `spacing` is that of the outputs in a phase of a deconvolution.
    """

    def __init__(
        self,
        k: Builder,
        form: Form,
        spacing: Triple | None,
        source: Ptr,
        zeros: Ptr,
        first: Int,
        count: Int,
    ) -> None:
        self.k, self.form, self.count, self._spacing = k, form, count, spacing
        # The outputs from a tile to the next, as a rule; and the destination's pixels.
        self._next = form.tile[-1] if form.axes[-1].output_step == 1 else 1
        self.ahead = self._next * (spacing[-1] if spacing else 1)
        self._source, self._zeros, self._first = source, zeros, first
        self._in, self._out, self._pad, self._grid = (
            [k.arg(f"{name}_{axis}") for axis in "dhw"[-len(form.axes) :]]
            for name in ("in", "out", "pad", "tiles")
        )
        self._starts = [k.stack(len(axis.pieces)).words() for axis in form]
        for axis, table in zip(form, self._starts, strict=True):
            for n, piece in enumerate(axis.pieces):
                k.store_word(table + n, k.integer(piece.first * axis.dilation))

    @contextlib.contextmanager
    def each(self) -> Iterator[Tile]:
        position, advance = positions_from(self.k, self._first, self._grid[::-1])
        with self.k.loop(self.count) as index:
            image, *place = (at.get() for at in position[::-1])
            tile = Tile(index, image, [], [])
            for at, axis, size in zip(place, self.form, self._out, strict=True):
                step = axis.output_step
                tile.first.append(first := at // step * (step * axis.tile) + at % step)
                left = (size - first + (step - 1)) // step
                tile.counts.append(left.at_most(axis.tile) if axis.tile > 1 else 1)
            yield tile
            advance()

    def window(self, tile: Tile) -> list[Int]:
        """The cell that the first output's first tap reads."""
        axes = zip(tile.first, self.form, self._pad, strict=True)
        return [first * axis.stride - pad for first, axis, pad in axes]

    def corner(self, tile: Tile, piece: Sequence[Index]) -> list[Int]:
        """The first cell that a piece reads."""
        axes = zip(self.window(tile), self.form, piece, self._starts, strict=True)
        return [
            cell + (axis.pieces[n].first * axis.dilation)
            if isinstance(n, int)
            else cell + self.k.load_int(starts + n)
            for cell, axis, n, starts in axes
        ]

    def pixel(self, tile: Tile, corner: Sequence[Int], index: Sequence[Index]) -> Ptr:
        """So many of a piece's cells from the corner."""
        return self.line(tile, corner, index, 0, 1)[0]

    def line(
        self, tile: Tile, corner: Sequence[Int], index: Sequence[Index], axis: int, count: int
    ) -> list[Ptr]:
        """That pixel, and the next ones along an axis."""
        k, axes = self.k, zip(corner, index, self.form, strict=True)
        cell = [first + at * each.cell_step for first, at, each in axes]
        pitch, step = k.arg("src_pitch"), self.form.axes[axis].cell_step
        first = self._source + flat([tile.image, *cell], [0, *self._in]) * pitch
        for size in self._in[axis + 1 :]:
            pitch *= size

        def is_inside(n: int) -> Flag:
            flag = (cell[axis] + n * step).within(self._in[axis])
            for other in set(range(len(cell))) - {axis}:
                flag &= cell[other].within(self._in[other])
            return flag

        if count == 1:
            return [k.select(is_inside(0), first, self._zeros)]
        pixels = [Var(first)]
        for _ in range(count - 1):
            pixels.append(Var(pixels[-1].get() + pitch * step))
        with k.when(~(is_inside(0) & is_inside(count - 1))):
            for n, pixel in enumerate(pixels):
                pixel.set(k.select(is_inside(n), pixel.get(), self._zeros))
        return [pixel.get() for pixel in pixels]

    def prefetch_source(self, line: list[Ptr], axis: int) -> None:
        """Ask for the pixels that the next tile reads in place of these, and this one does not."""
        ahead = self.k.arg("src_pitch") * (self._next * self.form.axes[-1].stride)
        overlaps = axis == len(self._in) - 1 and self._next > 1
        for pixel in line[-self._next :] if overlaps else line:
            self.k.prefetch(pixel + ahead, level=2)

    def output(self, tile: Tile, index: Sequence[Index]) -> Index:
        """The destination's pixel for one of a tile's outputs."""
        axes = zip(tile.first, index, self.form, strict=True)
        place = [first + at * axis.output_step for first, at, axis in axes]
        if not self._spacing:
            return flat([tile.image, *place], [0, *self._out])
        missing = [self.k.integer(0)] * (3 - len(place))
        return first_output(self.k, self._spacing, tile.image, missing + place)[1]

    def output_step(self, axis: int) -> Index:
        """The destination's pixels from one output to the next along an axis."""
        step, names = self.form.axes[axis].output_step, "dhw"[-len(self._out) :]
        if not self._spacing:
            return math.prod(self._out[axis + 1 :], start=step)
        sizes = [self.k.arg(f"dst_{name}") for name in names[axis + 1 :]]
        return math.prod(sizes, start=step * self._spacing[axis - len(names)])

    def some_pixels(
        self, tile: Tile, corner: Sequence[Int], indices: Sequence[Sequence[Index]]
    ) -> tuple[Flag, list[Ptr]]:
        """The pixels at all combinations of these rising indices, and whether all of them exist."""
        pitch, flags, offsets = self.k.arg("src_pitch"), [], []
        axes = list(zip(corner, indices, self.form, self._in, strict=True))
        for first, own, axis, size in axes[::-1]:
            cells = [first + at * axis.cell_step for at in own]
            flags += [cells[0].within(size), cells[-1].within(size)]
            offsets.append([cell * pitch for cell in cells])
            pitch *= size
        pixels = [self._source + tile.image * pitch]
        for own in offsets[::-1]:
            pixels = [pixel + offset for pixel in pixels for offset in own]
        return functools.reduce(Flag.__and__, flags), pixels
