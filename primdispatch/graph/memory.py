"""The memory plan: buffers that are never alive together share bytes. It knows no operation."""

from __future__ import annotations

from collections.abc import Sequence

from primdispatch.core.counting import round_up
from primdispatch.core.program import ARENA_ALIGNMENT


class Arena:
    """For buffers with these lifetimes, each from its first step to its last."""

    def __init__(self, lifetimes: Sequence[tuple[int, int]]) -> None:
        self._rivals: list[list[int]] = [[] for _ in lifetimes]
        alive: list[int] = []
        for index in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
            alive = [other for other in alive if lifetimes[other][1] >= lifetimes[index][0]]
            for other in alive:
                self._rivals[other].append(index)
                self._rivals[index].append(other)
            alive.append(index)

    def offsets(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each buffer's offset, and the total. The largest goes first, into the smallest gap."""
        sizes = [round_up(size, ARENA_ALIGNMENT) for size in sizes]
        spans: dict[int, tuple[int, int]] = {}
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            gaps, end = [], 0
            for start, stop in sorted(
                spans[other] for other in self._rivals[index] if other in spans
            ):
                if start - end >= sizes[index]:
                    gaps.append((start - end, end))
                end = max(end, stop)
            offset = min(gaps)[1] if gaps else end
            spans[index] = (offset, offset + sizes[index])
        total = max((stop for _, stop in spans.values()), default=0)
        return [spans[index][0] for index in range(len(sizes))], total
