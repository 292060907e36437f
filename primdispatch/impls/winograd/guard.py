"""The generated test of whether a tile's outputs may come from its transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from primdispatch.backends.cpu.jit.builder import Builder, Var
from primdispatch.backends.cpu.jit.values import Flag, Int, Ptr, Words
from primdispatch.backends.cpu.jit.vectors import Vec

# What a tile's sums need, as bits. With none, they are good as they are.
DIRECT, ROUNDED, CLAMPED = 1, 2, 4

_SMALLEST_SQUARE = 1e-30  # below it, squares begin to underflow


class Guard:
    """Watches the values that a tile's transform loads, which proves most tiles harmless.

    A sum of squares bounds the largest value from above. Every window holds one of a few pixels,
    whose largest values bound the quietest window's from below.
    """

    def __init__(self, k: Builder, limits: Ptr, tile: int, channels: int, dtype: str) -> None:
        self._k, self._tile, self._channels, self._dtype = k, tile, channels, dtype
        self._ratio, self._floor, self._roundable = (k.broadcast(limits + n) for n in range(3))
        shared = sorted({2, max(2, tile - 1)})
        self._peak = Var(k.zero)
        self._witnesses = {(row, column): Var(k.zero) for row in shared for column in shared}

    def watch(self, row: int, pixels: Sequence[Vec]) -> None:
        """Take in one vector of channels of each pixel of a row."""
        first, *others = pixels
        squares = functools.reduce(lambda total, x: x.fma(x, total), others, first * first)
        self._peak.set(self._peak.get().larger(squares))
        for column, pixel in enumerate(pixels):
            if witness := self._witnesses.get((row, column)):
                witness.set(witness.get().larger(pixel * pixel))

    def verdict(self, table: Words, rows: Int, columns: Int) -> Int:
        """The bits for the tile whose pixels are in `table`, and which has so many outputs."""
        k, needs = self._k, Var(self._k.integer(0))
        least = (self._peak.get().greatest() / (self._ratio * self._ratio)).larger(_SMALLEST_SQUARE)
        is_plain = ((self._floor < 0.0) & (self._roundable < 0.0)).any()
        for witness in self._witnesses.values():
            is_plain &= (witness.get() > least).any()
        with k.when(~is_plain, rare=True):
            needs.set(self._examined(table, rows, columns))
        return needs.get()

    def _examined(self, table: Words, rows: Int, columns: Int) -> Int:
        k, side = self._k, self._tile + 2
        loudness = k.stack(side**2)
        peak, lowest, fraction = Var(k.zero), Var(k.zero), Var(k.zero)
        with k.loop(side**2) as pixel:
            start, loudest = k.load_pointer(table + pixel).typed(self._dtype), Var(k.zero)
            for channel, lanes in k.pieces(self._channels, k.lanes):
                x = k.load(start + channel, lanes)
                loudest.set(loudest.get().larger(abs(x)))
                lowest.set(lowest.get().smaller(x))
                fraction.set(fraction.get().larger(abs(x - x.rounded())))
            k.store(loudness + pixel * k.lanes, everywhere := loudest.get().greatest())
            peak.set(peak.get().larger(everywhere))
        quietest = Var(peak.get())
        with k.loop(rows) as y, k.loop(columns) as column:
            corner = loudness + (y * side + column) * k.lanes
            cells = (corner + (dy * side + dx) * k.lanes for dy in range(3) for dx in range(3))
            quietest.set(quietest.get().smaller(functools.reduce(Vec.larger, map(k.load, cells))))

        is_whole = (self._roundable >= 0.0).any() & ~(fraction.get() > 0.0).any()
        is_direct = (peak.get() / self._ratio > quietest.get()).any()
        is_direct |= is_whole & (peak.get() > self._roundable).any()
        is_non_negative = (self._floor >= 0.0).any() & ~(lowest.get() < 0.0).any()
        flags = ((DIRECT, is_direct), (ROUNDED, is_whole), (CLAMPED, is_non_negative))
        bits = (k.select(flag, k.integer(bit), k.integer(0)) for bit, flag in flags)
        return sum(bits, k.integer(0))


def mend(k: Builder, sums: Sequence[Var[Vec]], needs: Int, recompute: Callable[[], None]) -> None:
    """Give some sums of a tile what its verdict calls for."""

    def has(bit: int) -> Flag:
        return (needs // bit % 2).equals(1)

    total = functools.reduce(Vec.__add__, (each.get() for each in sums))
    is_spoilt = (total - total).is_nan().any()  # a NaN or Inf spreads over the tile
    with k.when(is_spoilt | (needs > 0), rare=True):
        for each in sums:
            each.set(k.select(has(ROUNDED), each.get().rounded() + 0.0, each.get()))
            each.set(k.select(has(CLAMPED), each.get().larger(0.0), each.get()))
        with k.when(is_spoilt | has(DIRECT)):
            recompute()
