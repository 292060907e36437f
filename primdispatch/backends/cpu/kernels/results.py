"""Where the GEMM's columns go in the destination."""

from collections.abc import Callable, Iterator
from typing import Protocol

import attrs

from primdispatch.backends.cpu.jit.builder import Builder
from primdispatch.backends.cpu.jit.values import Flag, Index, Int, Ptr
from primdispatch.backends.cpu.jit.vectors import IntVec, Vec
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.microkernel import Sums
from primdispatch.backends.cpu.kernels.rows import Block


class Results(Protocol):
    @property
    def takes_pitch(self) -> bool:
        """Whether the destination's pixels may have gaps between them."""

    @property
    def knows_columns(self) -> bool:
        """Whether each panel needs code of its own, in which its first column is a constant."""

    def next_block(self, dst: Ptr, block: Block) -> Ptr | None:
        """Where the next block's results start, if they lie in one piece."""

    def writer(
        self, k: Builder, epilogue: VectorEpilogue, block: Block, column: Index, columns: int
    ) -> Callable[[Int, Sums], None]:
        """A function of (tile, sums) for one panel. It is given the tiles in order."""


def each_row(
    k: Builder, epilogue: VectorEpilogue, sums: Sums, is_plain: Flag, count: Int
) -> Iterator[tuple[Index, list[Vec | IntVec]]]:
    """Yields (row, its sums): unrolled for a plain tile, else in a loop over `count` rows."""

    def meant(words: list[Vec]) -> list[Vec | IntVec]:
        return [word.bits() if epilogue.is_integer else word for word in words]

    width = len(sums[0]) * k.lanes
    for unrolled in (False,) if epilogue.is_long else k.either(is_plain):
        if unrolled:
            yield from enumerate(map(meant, sums))
            continue
        spill = k.stack(len(sums) * len(sums[0]))
        for n, vector in enumerate(vector for vectors in sums for vector in vectors):
            k.store(spill + n * k.lanes, vector)
        with k.loop(count.at_most(len(sums))) as row:
            yield row, meant([k.load(spill + (row * width + n)) for n in range(0, width, k.lanes)])


@attrs.frozen
class Channels:
    """Row i is pixel i of the destination, and the columns are one group's channels."""

    oc: int
    groups: int  # that lie side by side in a pixel
    takes_pitch = True
    knows_columns = False

    def next_block(self, dst: Ptr, block: Block) -> Ptr | None:
        return dst + (block.first + block.count) * self.oc if self.groups == 1 else None

    def writer(
        self, k: Builder, epilogue: VectorEpilogue, block: Block, column: Index, columns: int
    ) -> Callable[[Int, Sums], None]:
        channel = block.group * self.oc + column

        def finish(tile: Int, sums: Sums) -> None:
            left, first = block.count - tile * block.rows, block.first + tile * block.rows
            for row, vectors in each_row(k, epilogue, sums, left >= block.rows, left):
                for n, vector in zip(range(0, columns, k.lanes), vectors, strict=True):
                    epilogue.store_pixel(k, vector, first + row, channel + n, columns - n)

        return finish
