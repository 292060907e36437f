"""Rows found through a table of pointers, which each task builds for its own pixels."""

import contextlib
import math
from collections.abc import Callable, Iterator

import attrs

from primdispatch.backends.cpu.jit.builder import Builder, Var
from primdispatch.backends.cpu.jit.values import Flag, Int, Ptr, Words
from primdispatch.backends.cpu.kernels.rows import Block
from primdispatch.backends.cpu.kernels.source import Reader
from primdispatch.backends.cpu.kernels.tasks import positions_from
from primdispatch.core.counting import LINE_FLOATS, round_up
from primdispatch.ops.convolution.problem import Grouped
from primdispatch.ops.window import Triple

_SHORT_RUN = 16  # below this many channels, changing pointers costs as much as the products


@attrs.frozen
class Indirect:
    """One pointer per pixel and tap. Padding points at a run of zeros.

    With few channels, the taps along the width are adjacent in memory and are merged into one run.
    A run that crosses the left or right edge is then copied, with its zeros, to a patch.
    """

    ic: int
    groups: int
    kernel: Triple
    strides: Triple
    dilation: Triple
    merged: int = 1  # taps in a run

    @classmethod
    def of(cls, p: Grouped) -> "Indirect":
        merges = p.groups == 1 and p.dilation[2] == 1 and p.ic < _SHORT_RUN
        return cls(p.ic, p.groups, p.kernel, p.strides, p.dilation, p.kernel[2] if merges else 1)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel) // self.merged

    @property
    def run(self) -> int:
        return self.ic * self.merged

    @property
    def task_floats(self) -> int:
        """A run of zeros, which is also the size of a patch."""
        return round_up(self.run, LINE_FLOATS)

    @property
    def pixel_floats(self) -> int:
        return self.taps * (2 + self.task_floats if self.merged > 1 else 2)

    def locate(
        self, k: Builder, reader: Reader, scratch: Ptr, block: Block
    ) -> Callable[[Int, Int], list[Ptr]]:
        count, rows, tiles = block.count, block.rows, block.tiles
        zeros, table = (
            reader.padding(scratch, self.task_floats),
            (scratch + self.task_floats).words(),
        )
        source = reader.array + block.group * self.ic
        patch = Var((table + tiles * (rows * self.taps)).typed(reader.dtype))

        sizes = [k.arg(f"out_{axis}") for axis in "whd"]
        position, advance = positions_from(k, block.first, sizes)

        with k.loop(tiles) as tile:
            entries = table + tile * (self.taps * rows)
            x = position[0].get()
            first_cell = x * self.strides[2] - k.arg("pad_w")
            span = (rows - 1) * self.strides[2] + (self.kernel[2] - 1) * self.dilation[2] + 1
            in_one_row = (x + rows <= sizes[0]) & ((tile + 1) * rows <= count)
            for is_plain in k.either(
                in_one_row & (first_cell >= 0) & (first_cell + span <= k.arg("in_w"))
            ):
                if is_plain:
                    self._plain_tile(k, position, source, zeros, entries, rows)
                    position[0].set(x + (rows - 1))
                    advance()
                    continue
                with k.loop(rows) as row:
                    self._pixel(k, reader, position, source, zeros, patch, entries + row, rows)
                    with k.when(tile * rows + row + 1 < count):  # else the last pixel repeats
                        advance()

        def rows_of(tile: Int, tap: Int) -> list[Ptr]:
            entries = table + (tile * self.taps + tap) * rows
            return [k.load_pointer(entries + row).typed(reader.dtype) for row in range(rows)]

        return rows_of

    def next_block(self, reader: Reader, block: Block) -> None:
        return None

    @contextlib.contextmanager
    def _kernel_rows(
        self, k: Builder, position: list[Var[Int]], source: Ptr
    ) -> Iterator[tuple[Int, Flag, Ptr, Int]]:
        """A loop that gives each row of a pixel's window: its first tap, whether the source has
        that row, where the row starts, and the window's first cell in it.
        """
        x, y, z, image = (at.get() for at in position)
        z0, y0, x0 = (
            at * stride - k.arg(f"pad_{axis}")
            for at, stride, axis in zip((z, y, x), self.strides, "dhw", strict=True)
        )
        depth, height, width = (k.arg(f"in_{axis}") for axis in "dhw")
        with k.loop(self.kernel[0]) as kz, k.loop(self.kernel[1]) as ky:
            z, y = z0 + kz * self.dilation[0], y0 + ky * self.dilation[1]
            first_pixel = ((image * depth + z) * height + y) * width
            row = source + first_pixel * (self.groups * self.ic)
            tap = (kz * self.kernel[1] + ky) * (self.kernel[2] // self.merged)
            yield tap, z.within(depth) & y.within(height), row, x0

    def _plain_tile(
        self,
        k: Builder,
        position: list[Var[Int]],
        source: Ptr,
        zeros: Ptr,
        entries: Words,
        rows: int,
    ) -> None:
        """Most tiles lie in one row and away from its ends, so their pointers are evenly spaced."""
        channels = self.groups * self.ic
        with (
            self._kernel_rows(k, position, source) as (tap, has_row, row, x0),
            k.loop(self.kernel[2] // self.merged) as kx,
        ):
            pointer = k.select(has_row, row + (x0 + kx * self.dilation[2]) * channels, zeros)
            step = k.select(has_row, k.integer(self.strides[2] * channels), k.integer(0))
            for m in range(rows):
                k.store_word(entries + ((tap + kx) * rows + m), pointer)
                pointer += step

    def _pixel(
        self,
        k: Builder,
        reader: Reader,
        position: list[Var[Int]],
        source: Ptr,
        zeros: Ptr,
        patch: Var[Ptr],
        entries: Words,
        rows: int,
    ) -> None:
        channels, width = self.groups * self.ic, k.arg("in_w")
        with self._kernel_rows(k, position, source) as (tap, has_row, row, x0):
            if self.merged == 1:
                with k.loop(self.kernel[2]) as kx:
                    x = x0 + kx * self.dilation[2]
                    cell = k.select(has_row & x.within(width), row + x * channels, zeros)
                    k.store_word(entries + (tap + kx) * rows, cell)
                return
            k.store_word(entries + tap * rows, k.select(has_row, row + x0 * channels, zeros))
            with k.when(has_row & ((x0 < 0) | (x0 + self.merged > width))):
                k.store_word(entries + tap * rows, patch.get())
                with k.loop(self.run, step=k.lanes) as at:
                    start = x0 * channels + at
                    inside = k.lanes_from(0 - start) & k.first_lanes(width * channels - start)
                    values = inside.select(k.load(row + start, inside), reader.zero_point)
                    k.store(patch.get() + at, values)
                patch.set(patch.get() + self.task_floats)
