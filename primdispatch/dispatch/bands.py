"""Cutting a problem into bands of output, so that copies and scratch stay within a budget."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import attrs

from primdispatch.arrays.buffers import Shape, carved_bytes
from primdispatch.core.cost import Work
from primdispatch.core.counting import CACHE_LINE, ceil_div, round_up
from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Extent, Layout, Problem, Tensor, Triple
from primdispatch.core.types import itemsize
from primdispatch.host.isa import Isa

DEFAULT_MAX_SCRATCH = 60 << 20  # leaves room under 64 MiB for NumPy's own small buffers
_MOST_GROWTH, _GROWTH_FOR_THREADS = 256, 16  # of that default, in sizes of the problem's arrays
_STAGED_BAND_BYTES = 12 << 20  # copies of this size are still in the last cache when they are read
_BAND_FLOPS_PER_THREAD = 2.5e10  # about a quarter of a second
_FEWEST_PIXELS = 128  # with fewer rows, BLAS would spend its time on reading the weights


class Limits(NamedTuple):
    threads: int  # that really run
    planned_threads: int  # that bands and blocks are cut for
    scratch: int


class Staged(NamedTuple):
    """Which arrays the executor cannot take as they are, so that they pass through a copy."""

    src: bool
    dst: bool
    operands: tuple[bool, ...]  # for each operand of the result's size

    @property
    def any(self) -> bool:
        return self.src or self.dst or any(self.operands)


@attrs.frozen
class Bands:
    extent: Extent  # of one band
    buffers: tuple[Shape, ...]  # of bytes, for the source, the destination and each operand
    scratch_bytes: int  # of one band
    count: int
    in_parallel: bool


def expected_staging(p: Problem, conf: Conf) -> Staged:
    """For arrays that are what their descriptors say."""

    def differs(tensor: Tensor, layout: Layout | None) -> bool:
        if layout is None:
            return tensor.layout is None
        return layout not in tensor.dense_as

    dst = differs(p.dst, conf.dst_layout)
    operands = tuple(dst for step in p.operand_steps if step.source == "full")
    return Staged(differs(p.src, conf.src_layout) or fills_padding(p), dst, operands)


def fills_padding(p: Problem) -> bool:
    """Executors know only zero padding; the other modes are copied in."""
    return p.padding_mode != "zeros" and p.is_padded


def without_gaps(p: Problem, conf: Conf, extent: Extent) -> Problem:
    """The problem on a copy that leaves out the cells between taps, which this box never reads."""
    if not (conf.any_dilation and fills_padding(p)):
        return p
    axes = zip(p.dilation, extent[1:], p.strides, strict=True)
    dilation = tuple(min(step, (count - 1) * stride + 1) for step, count, stride in axes)
    return attrs.evolve(p, dilation=cast(Triple, dilation))


def _window_cells(p: Problem, conf: Conf, extent: Extent) -> int:
    return math.prod(without_gaps(p, conf, extent).window_extent(extent))


def executor_bytes(p: Problem, conf: Conf, extent: Extent, threads: int) -> int:
    """For bands of this size and the smaller last ones, which may be cut into larger blocks."""
    sizes = ({size, n % size or size} for n, size in zip(p.extent, extent, strict=True))
    boxes = cast(Iterable[Extent], itertools.product(*sizes))
    return round_up(max(conf.executor.scratch_bytes(p, box, threads) for box in boxes), CACHE_LINE)


def _results(p: Problem, staged: Staged) -> list[tuple[bool, int]]:
    """For the destination and each operand of its size: whether it is staged, and its item size."""
    dtypes = (p.dst.dtype, *(step.dtype for step in p.operand_steps if step.dtype))
    return list(zip((staged.dst, *staged.operands), map(itemsize, dtypes), strict=True))


def _most_pixels(p: Problem, conf: Conf) -> float:
    """Of a band: Python sees Ctrl-C only between two BLAS calls."""
    flops = _BAND_FLOPS_PER_THREAD * (conf.work.threads if conf.blas_threads else 1)
    efficient = max(_FEWEST_PIXELS, math.prod(conf.band_multiple))
    return max(efficient, p.pixels * flops / max(conf.work.flops, 1))


def default_budget(p: Problem, conf: Conf, threads: int) -> int:
    """The scratch that a conf may take if the caller sets no limit.

    It grows where a huge window's smallest useful band needs more, in step with the problem.
    """
    block = cast(Extent, tuple(map(min, p.extent, (1, *conf.band_multiple))))
    copies = _window_cells(p, conf, block) * p.in_channels * itemsize(p.src.dtype)
    copies += math.prod(block) * p.out_channels * itemsize(p.dst.dtype) * (1 + len(p.operand_steps))
    needed = executor_bytes(p, conf, block, threads) + 2 * copies if p.batch else 0
    team = threads if conf.parallel_bands else 1
    problem_bytes = p.data_bytes + p.weights_elements * p.arithmetic.itemsize
    wanted = min(team * needed, max(needed, _GROWTH_FOR_THREADS * problem_bytes))
    return max(DEFAULT_MAX_SCRATCH, min(wanted + (1 << 20), _MOST_GROWTH * problem_bytes))


def plan_bands(p: Problem, conf: Conf, staged: Staged, threads: int, budget: int) -> Bands:
    """The largest bands that suit. If even one pixel exceeds `budget`, so does the result."""
    results, most_pixels = _results(p, staged), _most_pixels(p, conf)

    def buffers(extent: Extent) -> tuple[Shape, ...]:
        # A band of a dense array need not be dense itself.
        partial = extent != p.extent and not conf.takes_views
        source = _window_cells(p, conf, extent) * p.in_channels
        source *= staged.src or (partial and conf.src_layout is not None)
        result = math.prod(extent) * p.out_channels
        return (
            (source * itemsize(p.src.dtype),),
            *((result * size * (flag or partial),) for flag, size in results),
        )

    @functools.cache
    def scratch(extent: Extent) -> int:
        # A blocked tensor is read and written through one more copy.
        copies = 1 if p.src.layout and p.dst.layout else 2
        own = executor_bytes(p, conf, extent, threads)
        return own + copies * carved_bytes(buffers(extent), 1)

    def touched(extent: Extent) -> int:
        if math.prod(extent) > most_pixels:
            return budget + 1
        return scratch(extent) + math.prod(extent) * p.out_channels * itemsize(p.dst.dtype)

    if not p.batch:
        return Bands(p.extent, buffers(p.extent), 0, 0, in_parallel=False)
    # Threads could meet in one block of a blocked destination.
    in_parallel = conf.parallel_bands and p.dst.layout is not None
    team = threads if in_parallel else 1
    best = None
    if conf.band_bytes:
        best = _largest(
            p.extent, touched, min(conf.band_bytes, budget // team), conf.band_multiple, team
        )
    elif staged.any:
        wanted = _STAGED_BAND_BYTES + conf.executor.scratch_bytes(p, p.extent, threads)
        best = _largest(p.extent, scratch, min(wanted, budget), conf.band_multiple, 1)
    extent = best or _largest(p.extent, scratch, budget, conf.band_multiple, 1) or (1, 1, 1, 1)
    count = math.prod(map(ceil_div, p.extent, extent))
    return Bands(extent, buffers(extent), scratch(extent), count, in_parallel and count > 1)


def _largest(
    whole: Extent, size_of: Callable[[Extent], int], budget: int, multiples: Triple, team: int
) -> Extent | None:
    """Whole images if they fit, else whole planes, whole rows, or parts of rows.

    Where it can, it keeps to the multiples, and makes the number of bands a multiple of `team`.
    """
    if team == 1 and size_of(whole) <= budget:
        return whole
    for units in dict.fromkeys((tuple(map(min, whole, (1, *multiples))), (1, 1, 1, 1))):
        for axis, (size, unit) in enumerate(zip(whole, units, strict=True)):

            def box(steps: int, axis: int = axis, units: tuple[int, ...] = units) -> Extent:
                count = min(steps * units[axis], whole[axis])
                return cast(Extent, (*units[:axis], count, *whole[axis + 1 :]))

            steps = ceil_div(size, unit)
            if (steps > 1 or axis == 3) and size_of(box(1)) <= budget:
                most = steps
                if size_of(box(steps)) > budget:
                    most = 1 + bisect.bisect(range(2, steps), budget, key=lambda n: size_of(box(n)))
                outer = math.prod(map(ceil_div, whole[:axis], units))
                even = ceil_div(
                    steps, round_up(ceil_div(steps, most), team // math.gcd(team, outer))
                )
                return box(next((n for n in (even, most) if size_of(box(n)) <= budget), 1))
    return None


def box_at(whole: Extent, band: Extent, index: int) -> tuple[Extent, Extent]:
    """(start, extent) of one band."""
    start: list[int] = []
    for n, size in zip(whole[::-1], band[::-1], strict=True):
        index, at = divmod(index, ceil_div(n, size))
        start.insert(0, at * size)
    extent = (min(size, n - at) for at, size, n in zip(start, band, whole, strict=True))
    return cast(Extent, tuple(start)), cast(Extent, tuple(extent))


def staging_work(p: Problem, staged: Staged, bands: Bands, isa: Isa | None, threads: int) -> Work:
    results = staged.dst + sum(staged.operands)
    source = staged.src * bands.count * bands.buffers[0][0]
    per_result = sum(size for flag, size in _results(p, staged) if flag)
    copied = source + per_result * p.dst_elements
    calls = bands.count * (8 + 6 * (staged.src + results)) if staged.any or bands.count > 1 else 0
    if isa:
        return Work(bytes=1.5 * copied, threads=threads, calls=calls)
    return Work(numpy_bytes=5 * copied, calls=calls)
