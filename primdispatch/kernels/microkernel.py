"""The one GEMM micro-kernel, and the loops that sweep it over a block of rows.

    sums[m][n] = sum over t and i of rows(t)[m][i] * panel[t][i][n]

A row is `taps` runs of `run` contiguous values, wherever the caller says that they are. The caller
gives whole tiles, so it repeats a real row where it has too few. The destination is its business.
"""

from collections.abc import Callable

import attrs

from primdispatch.core.counting import CACHE_LINE, ceil_div, even_block, round_up
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.values import Index, Int, Ptr, Vec
import os
T=lambda n,d:int(os.environ.get(n,d))

Sums = list[list[Vec]]  # [row][vector]

_UNROLL = T("UNROLL",4)
_LINE = CACHE_LINE // 4


@attrs.frozen
class MicroKernel:
    """The reduction is cut into chunks, so that a chunk of the panel stays in cache for every tile.

    Chunks are summed separately, which also keeps long f32 reductions accurate.
    """

    rows: int
    taps: int
    run: int
    chunk: int  # reduction steps, at most
    prefetches: int  # lines of the next chunk, in each unrolled step

    @property
    def taps_per_chunk(self) -> int:
        return even_block(self.taps, self.chunk // self.run)

    @property
    def piece(self) -> int:
        """Of one run, in a chunk."""
        return round_up(even_block(self.run, self.chunk), _UNROLL)

    @property
    def chunks(self) -> int:
        return ceil_div(self.taps, self.taps_per_chunk) * ceil_div(self.run, self.piece)

    def sweep(
        self,
        k: Builder,
        vectors: int,
        panel: Ptr,
        tiles: Int,
        partial: Ptr,
        rows_of: Callable[[Int, Int], list[Ptr]],
        finish: Callable[[Int, Sums], None],
        before_last: Callable[[Int], None] = lambda tile: None,
    ) -> None:
        """Call `finish(tile, sums)` for each tile, whose runs start at `rows_of(tile, tap)`.

        `partial` has room for the sums of all tiles. `before_last` can prefetch the destination.
        """
        width = vectors * k.lanes
        # What follows a chunk in memory is the next chunk; fetch it evenly during this one.
        pace = (k.integer(width * _UNROLL) + tiles - 1) // tiles
        pace = pace.at_most(self.prefetches * _LINE)
        with (
            k.loop(self.taps, step=self.taps_per_chunk) as tap,
            k.loop(self.run, step=self.piece) as start,
        ):
            tap_stop = (tap + self.taps_per_chunk).at_most(self.taps)
            length: Index = self.run
            if self.piece < self.run:
                length = (self.run - start).at_most(self.piece)
            chunk = panel + (tap * self.run + start) * width
            ahead = Var(chunk + (tap_stop - tap) * length * width)
            is_first = (tap + start).equals(0)
            is_last = tap_stop.equals(self.taps) & (start + length).equals(self.run)

            with k.loop(tiles) as tile:
                with k.when(is_last):
                    before_last(tile)
                totals = [[Var(k.zero) for _ in range(vectors)] for _ in range(self.rows)]
                with k.loop(tap_stop, tap) as t:
                    rows = [row + start for row in rows_of(tile, t)]
                    weights = chunk + (t - tap) * (self.run * width)
                    self._multiply(k, totals, rows, weights, length, ahead, pace)
                if self.chunks == 1:
                    finish(tile, _values(totals))
                    continue_from = None
                else:
                    continue_from = partial + tile * (self.rows * width)
                if continue_from is not None:
                    flat = [total for row in totals for total in row]
                    with k.when(~is_first):
                        for n, total in enumerate(flat):
                            total.set(total.get() + k.load(continue_from + n * k.lanes))
                    for last in k.either(is_last):
                        if last:
                            finish(tile, _values(totals))
                        else:
                            for n, total in enumerate(flat):
                                k.store(continue_from + n * k.lanes, total.get())

    def _multiply(
        self,
        k: Builder,
        totals: list[list[Var[Vec]]],
        rows: list[Ptr],
        weights: Ptr,
        length: Index,
        ahead: Var[Ptr],
        pace: Int,
    ) -> None:
        width = len(totals[0]) * k.lanes

        def steps(first: Index, count: int) -> None:
            sums, base = _values(totals), weights + first * width
            sources = [row + first for row in rows]
            for step in range(count):
                w = [k.load(base + (step * width + n)) for n in range(0, width, k.lanes)]
                if T("PFW",0):
                    for n in range(0, width, _LINE): k.prefetch(base + (step * width + n + T("PFW",0)))
                for m, source in enumerate(sources):
                    x = k.broadcast(source + step)
                    sums[m] = [x.fma(weight, total) for weight, total in zip(w, sums[m], strict=True)]
            for row, new_row in zip(totals, sums, strict=True):
                for total, new in zip(row, new_row, strict=True):
                    total.set(new)

        unrolled = length // _UNROLL * _UNROLL
        with k.loop(unrolled, step=_UNROLL) as first:
            for line in range(self.prefetches):
                k.prefetch(ahead.get() + line * _LINE, level=2)
            ahead.set(ahead.get() + pace)
            steps(first, _UNROLL)
        if self.run % _UNROLL:
            with k.loop(length, unrolled) as first:
                steps(first, 1)


def _values(totals: list[list[Var[Vec]]]) -> Sums:
    return [[total.get() for total in row] for row in totals]


def choose_rows(most: int, vectors: int, count: int) -> int:
    """The tile height that computes `count` rows soonest. Lower tiles load more per product."""
    if T("MR",0): return T("MR",0)
    heights = range(most, max(most - 3, 0), -1)
    return min(heights, key=lambda rows: ceil_div(count, rows) * (rows + 0.4))


def micro_kernel(
    rows: int, width: int, taps: int, run: int, tiles: int, l1_bytes: int
) -> MicroKernel:
    """`tiles` share each chunk of the panel: the fewer they are, the faster it must be fetched."""
    chunk = T("CHUNK", 65536) // (4 * width)
    lines = ceil_div(width * _UNROLL, _LINE)
    prefetches = min(lines, 1 << (ceil_div(lines, tiles) - 1).bit_length())
    return MicroKernel(rows, taps, run, chunk, min(prefetches, T("PFMAX",16)))
