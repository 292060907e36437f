"""Rows found through a table of pointers, which each task builds for its own pixels."""

import math
from collections.abc import Callable

import attrs

from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.core.problem import Problem, Triple
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.values import Index, Int, Ptr
from primdispatch.kernels.epilogue import SRC
from primdispatch.kernels.tasks import positions_from

_LINE = CACHE_LINE // 4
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

    @classmethod
    def of(cls, p: Problem) -> "Indirect":
        return cls(p.ic, p.groups, p.kernel, p.strides, p.dilation)

    @property
    def merged(self) -> int:
        adjacent = self.groups == 1 and self.dilation[2] == 1
        return self.kernel[2] if adjacent and self.ic < _SHORT_RUN else 1

    @property
    def taps(self) -> int:
        return math.prod(self.kernel) // self.merged

    @property
    def run(self) -> int:
        return self.ic * self.merged

    @property
    def _padded_run(self) -> int:
        return round_up(self.run, _LINE)

    def scratch_floats(self, pixels: Index) -> Index:
        patch = self._padded_run if self.merged > 1 else 0
        return self._padded_run + pixels * self.taps * (2 + patch)

    def locate(
        self, k: Builder, scratch: Ptr, group: Int, first: Int, count: Int, rows: int
    ) -> Callable[[Int, Int], list[Ptr]]:
        zeros, table = scratch, (scratch + self._padded_run).words()
        with k.loop(self._padded_run, step=k.lanes) as at:
            k.store(zeros + at, k.zero)
        tiles = (count + (rows - 1)) // rows
        patch = Var((table + tiles * (rows * self.taps)).floats())

        sizes = [k.arg(f"out_{axis}") for axis in "whd"]
        position, advance = positions_from(k, first, sizes)

        with k.loop(tiles) as tile, k.loop(rows) as row:
            entry = Var(table + (tile * (self.taps * rows) + row))

            def append(pointer: Ptr) -> None:
                k.store_word(entry.get(), pointer)
                entry.set(entry.get() + rows)

            self._pixel(k, [at.get() for at in position], group, zeros, patch, append)
            # Rows past the end repeat the last pixel.
            with k.when(tile * rows + row + 1 < count):
                advance()

        def rows_of(tile: Int, tap: Int) -> list[Ptr]:
            entries = table + (tile * self.taps + tap) * rows
            return [k.load_pointer(entries + row) for row in range(rows)]

        return rows_of

    def _pixel(
        self,
        k: Builder,
        position: list[Int],
        group: Int,
        zeros: Ptr,
        patch: Var[Ptr],
        append: Callable[[Ptr], None],
    ) -> None:
        depth, height, width = (k.arg(f"in_{axis}") for axis in "dhw")
        z0, y0, x0 = (
            at * stride - k.arg(f"pad_{axis}")
            for at, stride, axis in zip(position[2::-1], self.strides, "dhw", strict=True)
        )
        channels = self.groups * self.ic
        with k.loop(self.kernel[0]) as kz, k.loop(self.kernel[1]) as ky:
            z, y = z0 + kz * self.dilation[0], y0 + ky * self.dilation[1]
            has_row = z.within(depth) & y.within(height)
            row_start = ((position[3] * depth + z) * height + y) * width
            row = k.array(SRC) + (row_start * channels + group * self.ic)
            if self.merged == 1:
                with k.loop(self.kernel[2]) as kx:
                    x = x0 + kx * self.dilation[2]
                    append(k.select(has_row & x.within(width), row + x * channels, zeros))
            else:
                pointer = Var(k.select(has_row, row + x0 * channels, zeros))
                with k.when(has_row & ((x0 < 0) | (x0 + self.merged > width)), rare=True):
                    pointer.set(patch.get())
                    patch.set(patch.get() + self._padded_run)
                    with k.loop(self.run, step=k.lanes) as at:
                        start = x0 * channels + at
                        inside = k.lanes_from(0 - start) & k.first_lanes(width * channels - start)
                        k.store(pointer.get() + at, k.load(row + start, inside))
                append(pointer.get())
