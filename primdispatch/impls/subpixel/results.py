"""The store that turns a GEMM's columns into the neighbouring pixels of a block."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from primdispatch.backends.cpu.jit.builder import Builder, Lanes
from primdispatch.backends.cpu.jit.values import Index, Int, Ptr
from primdispatch.backends.cpu.jit.vectors import IntVec, Vec
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.interleaving import first_output
from primdispatch.backends.cpu.kernels.microkernel import Sums
from primdispatch.backends.cpu.kernels.results import each_row
from primdispatch.backends.cpu.kernels.rows import Block
from primdispatch.backends.cpu.kernels.tasks import positions_from
from primdispatch.core.counting import CACHE_LINE, ceil_div
from primdispatch.ops.window import Triple

_TILES_AHEAD = 2


@attrs.frozen
class Interleaved:
    """Row i is a block of the destination. Its columns are runs, each filled up to whole vectors.

    A run is one phase's channels or, without groups, all the phases along the width.
    """

    groups: int
    oc: int
    counts: Triple  # of phases
    strides: Triple
    run: int

    def next_block(self, dst: Ptr, block: Block) -> None:
        return None

    def writer(
        self, k: Builder, epilogue: VectorEpilogue, block: Block, column: Index, columns: int
    ) -> Callable[[Int, Sums], None]:
        return _Writer(k, self, epilogue, block, column, columns).finish


class _Place(NamedTuple):
    """Of one vector of columns, in any block."""

    phase: tuple[Index, Index, Index]  # of its run's first pixel
    start: Index  # in its run
    offset: Index  # from the block's first output
    lanes: Lanes
    per_channel: Callable[[str], Vec]


class _Writer:
    def __init__(
        self,
        k: Builder,
        spec: Interleaved,
        epilogue: VectorEpilogue,
        block: Block,
        column: Index,
        columns: int,
    ) -> None:
        self.k, self.spec, self.epilogue, self.block = k, spec, epilogue, block
        self.channels = spec.groups * spec.oc
        self.size = [k.arg(f"dst_{axis}") for axis in "dhw"]
        self.blocks = [k.arg(f"out_{axis}") for axis in "whd"]
        self.position, self.advance = positions_from(k, block.first, self.blocks)
        self.places = [self._place(column, columns, n) for n in range(0, columns, k.lanes)]

    def _place(self, column: Index, columns: int, n: int) -> _Place:
        k, spec = self.k, self.spec
        padded = ceil_div(spec.run, k.lanes) * k.lanes
        index, start = (column + n) // padded, (column + n) % padded
        if not isinstance(column, int) and columns % padded == 0:  # every panel starts on a run
            start = n % padded
        across = spec.counts[2] * spec.oc // spec.run
        line, x = index // across, index % across
        z, y = line // spec.counts[1], line % spec.counts[1]
        lanes: Lanes = None
        if spec.run % k.lanes:
            lanes = spec.run - start if isinstance(start, int) else k.first_lanes(spec.run - start)
        first = self.block.group * spec.oc
        offset = ((self.size[1] * z + y) * self.size[2] + x) * self.channels + first + start

        if spec.run == spec.oc or spec.oc % k.lanes == 0:
            channel = first + start % spec.oc
            return _Place(
                (z, y, x), start, offset, lanes, lambda at: k.load(k.array(at) + channel, lanes)
            )
        # The channels repeat within a vector, so their values are laid out once for the panel.
        repeated = {at: k.stack(2) for at in self.epilogue.per_channel_arrays}
        for at, memory in repeated.items():
            with k.loop(k.lanes) as lane:
                k.store(memory + lane, k.broadcast(k.array(at) + (lane + start) % spec.oc))
        return _Place((z, y, x), start, offset, lanes, lambda at: k.load(repeated[at]))

    def _corner(self) -> tuple[list[Int], Int]:
        """The current block's first output, which may lie outside: its position and its offset."""
        x, y, z, image = (at.get() for at in self.position)
        position, pixel = first_output(self.k, self.spec.strides, image, (z, y, x))
        return position, pixel * self.channels

    def finish(self, tile: Int, sums: Sums) -> None:
        k, spec, rows = self.k, self.spec, self.block.rows
        left, column = self.block.count - tile * rows, self.position[0].get()
        corner, offset = self._corner()
        is_plain = (left >= rows) & (column + rows <= self.blocks[0])
        for axis, (first, count) in enumerate(zip(corner, spec.counts, strict=True)):
            if count > 1:
                last = first + (count + (rows - 1) * spec.strides[2] if axis == 2 else count)
                is_plain &= (first >= 0) & (last <= self.size[axis])

        for row, vectors in each_row(k, self.epilogue, sums, is_plain, left):
            if not isinstance(row, int):
                self._store_carefully(vectors)
                self.advance()
                continue
            pixel = offset + row * spec.strides[2] * self.channels
            for place, vector in zip(self.places, vectors, strict=True):
                self.epilogue.store(k, vector, pixel + place.offset, place.per_channel, place.lanes)
            if row == rows - 1:
                self._prefetch(offset)
                self.position[0].set(column + row)
                self.advance()

    def _prefetch(self, offset: Int) -> None:
        """The lines that a later tile will write, where the runs leave no gaps along a row."""
        dst, spec = self.k.array("dst", self.epilogue.dtype), self.spec
        if spec.run == spec.strides[2] * self.channels <= 2 * self.k.lanes:
            length = self.block.rows * spec.run
            for place in self.places:
                for at in range(0, length, CACHE_LINE // dst.itemsize):
                    self.k.prefetch(dst + (offset + place.offset + (_TILES_AHEAD * length + at)))

    def _store_carefully(self, vectors: list[Vec | IntVec]) -> None:
        """At the edges, only some of a block's outputs exist."""
        k, spec = self.k, self.spec
        corner, offset = self._corner()
        for place, vector in zip(self.places, vectors, strict=True):
            z, y, x = (first + phase for first, phase in zip(corner, place.phase, strict=True))
            exists, lanes = z.within(self.size[0]) & y.within(self.size[1]), place.lanes
            if spec.run == spec.oc:
                exists &= x.within(self.size[2])
            else:
                stop = ((self.size[2] - x) * spec.oc).at_most(spec.run)
                lanes = k.lanes_from(0 - x * spec.oc - place.start) & k.first_lanes(
                    stop - place.start
                )
            with k.when(exists):
                self.epilogue.store(k, vector, offset + place.offset, place.per_channel, lanes)
