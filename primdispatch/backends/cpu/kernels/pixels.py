"""For kernels whose tasks are runs of whole pixels, each with a run-time number of channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from primdispatch.backends.cpu.jit.builder import Builder, Lanes, Var
from primdispatch.backends.cpu.jit.cache import Spec
from primdispatch.backends.cpu.jit.values import Index, Int
from primdispatch.backends.cpu.jit.vectors import Mask, Vec
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.executor import GeneratedExecutor, Tasks
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div, round_up
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.strides import Shape
from primdispatch.core.types import F32
from primdispatch.ops.fused import Fused

RUN = 4  # vectors of channels at once
LONGEST_SUM = F32.longest_running_sum**2  # of terms in one lane, with one level of subtotals
_LEAST_VALUES = 8192  # in a task: they take as long as handing it to another thread
_TASKS_PER_THREAD = 8
_FLOPS_PER_INSTRUCTION = 2  # in each lane, at the peak


class Combine(NamedTuple):
    """A way to reduce many values to one."""

    start: float
    step: Callable[[Vec, Vec], Vec]


SUM, MAXIMUM = Combine(0.0, Vec.__add__), Combine(-math.inf, Vec.maximum)


def cut_pixels(values: int, extent: Shape, threads: int, scratch_bytes: int = 0) -> Tasks:
    """`values` are read for each pixel."""
    pixels = math.prod(extent)
    each = max(ceil_div(pixels, threads * _TASKS_PER_THREAD), ceil_div(_LEAST_VALUES, values))
    return Tasks(ceil_div(pixels, each), scratch_bytes, {"pixels": pixels, "task_pixels": each})


def own_pixels(k: Builder) -> tuple[Int, Int]:
    """The first pixel of this task, and the one after its last."""
    first = k.index * k.arg("task_pixels")
    return first, (first + k.arg("task_pixels")).at_most(k.arg("pixels"))


def channel_runs(
    k: Builder, vectors: int = RUN, stop: Int | None = None, start: Index = 0
) -> Iterator[tuple[Int, int, Mask | None]]:
    """Yields (first channel, vectors, lanes): in a loop over long runs, then for single vectors."""
    stop, width = k.arg("channels") if stop is None else stop, vectors * k.lanes
    if vectors > 1:
        whole = stop - (stop - start) % width
        with k.loop(whole, start, width) as channel:
            yield channel, vectors, None
        start = whole
    for channel, lanes in k.vectors_of(stop, start):
        yield channel, 1, lanes


def along_line(
    k: Builder,
    count: Int,
    combine: Combine,
    terms: Callable[[Int, Lanes], Sequence[Vec]],
    n: int = 1,
) -> list[Vec]:
    """Reduce a line in `n` ways at once. `terms(at, lanes)` gives those of one vector.

    Each result stands in every lane.
    """
    start, piece = k.zero.lift(combine.start), F32.longest_running_sum * k.lanes
    totals = [Var(start) for _ in range(n)]
    with k.loop(count, step=piece) as first:
        subtotals = [Var(start) for _ in totals]
        for at, vectors, lanes in channel_runs(k, RUN, (first + piece).at_most(count), first):
            found = [terms(at + index * k.lanes, lanes) for index in range(vectors)]
            for subtotal, each in zip(subtotals, zip(*found, strict=True), strict=True):
                term = functools.reduce(combine.step, each)
                term = term if lanes is None else lanes.select(term, start)
                subtotal.set(combine.step(subtotal.get(), term))
        _merge(combine, totals, subtotals)
    return [total.get().across(combine.step) for total in totals]


def across_pixels(
    k: Builder, first: Int, stop: Int, combine: Combine, terms: Callable[[Int], list[Vec]], n: int
) -> list[Vec]:
    """Reduce `n` vectors over some pixels, lane by lane. `terms(pixel)` gives those of one."""
    start, piece = k.zero.lift(combine.start), F32.longest_running_sum // 4
    totals = [Var(start) for _ in range(n)]
    with k.loop(stop, first, piece) as begin:
        subtotals = [Var(start) for _ in totals]
        with k.loop((begin + piece).at_most(stop), begin) as pixel:
            for subtotal, term in zip(subtotals, terms(pixel), strict=True):
                subtotal.set(combine.step(subtotal.get(), term))
        _merge(combine, totals, subtotals)
    return [total.get() for total in totals]


def _merge(combine: Combine, totals: list[Var[Vec]], subtotals: list[Var[Vec]]) -> None:
    for total, subtotal in zip(totals, subtotals, strict=True):
        total.set(combine.step(total.get(), subtotal.get()))


def pixel_work(p: Fused, target: Target, instructions: float, tasks: int) -> Work:
    """The work of a kernel with so many vector instructions for a result, before its epilogue."""
    assert target.isa
    values = p.dst_elements // p.out_channels * round_up(p.out_channels, target.isa.lanes)
    return Work(
        flops=_FLOPS_PER_INSTRUCTION * values * (instructions + VectorEpilogue.of(p).operations),
        bytes=target.waiting_bytes(p.data_bytes),
        threads=max(1, min(target.threads, tasks)),
    )


def pixel_conf(
    p: Fused,
    target: Target,
    kernel: Spec,
    summary: str,
    instructions: float,
    scratch_bytes: int = 0,
    **executor: Any,
) -> Conf:
    """For a kernel that works through `own_pixels`. `executor` goes to `GeneratedExecutor`."""
    reads = max(p.out_channels, p.src_elements // max(p.pixels, 1))
    cut = functools.partial(cut_pixels, reads, scratch_bytes=scratch_bytes)
    return Conf(
        summary=summary,
        executor=GeneratedExecutor(kernel, cut, reversible=True, **executor),
        work=pixel_work(p, target, instructions, cut(p.extent, target.threads).count),
        pitched=("src", "dst"),
    )
