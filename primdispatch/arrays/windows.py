"""Copying the source cells that a box of outputs reads, with the padding filled in."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from primdispatch.arrays.blocked import Data
from primdispatch.core.implementation import Call
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array

Box = tuple[slice, ...]
Copy = Callable[[Array, Array], Call]  # of (target, source)
_ALL = slice(None)


def numpy_copy(target: Array, source: Array) -> Call:
    return np.ndarray.__setitem__, target, ..., source


def copy_runs(target: Array, source: Array) -> Call:
    """For one type and contiguous last axes. Taking each run as one item saves a third."""
    run = np.dtype((np.void, source.shape[-1] * source.itemsize))
    return numpy_copy(target.view(run), source.view(run))


def _runs(window: range, size: int, mode: str) -> Iterator[tuple[slice, slice, int]]:
    """Cut a window into (cells of the copy, cells of the source, direction)."""
    at = window.start
    while at < window.stop:
        left = window.stop - at
        if 0 <= at < size:
            count = min(left, size - at)
            cells, direction = slice(at, at + count), 1
        elif mode in ("zeros", "replicate") or size == 1:
            count = min(left, -at) if at < 0 else left
            cells, direction = slice(0, 1) if at < 0 else slice(size - 1, size), 1
        else:
            # One period is the axis, then for the mirror modes the axis backwards.
            skipped = int(mode == "reflect")
            period = size if mode == "circular" else 2 * (size - skipped)
            phase = at % period
            if phase < size:
                count = min(left, size - phase)
                cells, direction = slice(phase, phase + count), 1
            else:
                count, top = min(left, period - phase), period - phase + skipped
                cells, direction = slice(top - count, top), -1
        if mode != "zeros" or 0 <= at < size:
            yield slice(at - window.start, at - window.start + count), cells, direction
        at += count


@functools.lru_cache(maxsize=256)
def _pieces(
    windows: tuple[range, ...], sizes: tuple[int, ...], mode: str
) -> tuple[list[Box], list[list[tuple[slice, slice, int]]]]:
    """The boxes of zeros, and each axis's runs."""
    zeros = []
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), start=1):
        if mode == "zeros" and window.start < 0:
            zeros.append((_ALL,) * axis + (slice(-window.start),))
        if mode == "zeros" and window.stop > size:
            zeros.append((_ALL,) * axis + (slice(max(0, size - window.start), None),))
    return zeros, [list(_runs(*axis, mode)) for axis in zip(windows, sizes, strict=True)]


def gather(
    out: Array,
    src: Data,
    images: slice,
    windows: tuple[range, ...],
    mode: str = "zeros",
    copy: Copy = numpy_copy,
) -> Iterator[Call]:
    """Fill `out` with `src[images, *windows]`, where the windows may reach past the edges."""
    # A window that wraps around many times has too many runs to keep.
    wraps = mode != "zeros" and any(
        len(w) > 8 * n for w, n in zip(windows, src.shape[1:], strict=False)
    )
    zeros, runs = (_pieces.__wrapped__ if wraps else _pieces)(windows, src.shape[1:4], mode)
    for box in zeros:
        yield np.ndarray.fill, out[box], 0
    for depth, height, width in itertools.product(*runs):
        piece = src[images, depth[1], height[1], width[1]]
        if mode != "zeros":
            piece = piece[:, :: depth[2], :: height[2], :: width[2]]
        yield copy(out[:, depth[0], height[0], width[0]], piece)


def padded(out: Array, src: Array, p: Problem) -> Iterator[Call]:
    """Fill `out` with the source, starting at the first cell that `p` reads."""
    windows = [range(-pad, size - pad) for pad, size in zip(p.pad_l, out.shape[1:4], strict=True)]
    return gather(out, src, _ALL, tuple(windows))


def without_unread_cells(src: Array, p: Problem) -> tuple[Array, Problem]:
    windows, p = p.cut((0, 0, 0, 0), p.extent)
    return src[:, *(slice(window.start, window.stop) for window in windows)], p


def sliding(source: Array, out_size: Sequence[int], p: Problem) -> Array:
    """A view (n, od, oh, ow, kd, kh, kw, c) of a dense source that has its padding."""
    image, *space, channel = source.strides
    between_outputs = (step * stride for step, stride in zip(space, p.strides, strict=True))
    between_taps = (step * dilation for step, dilation in zip(space, p.dilation, strict=True))
    shape = (source.shape[0], *out_size, *p.kernel, source.shape[-1])
    strides = (image, *between_outputs, *between_taps, channel)
    # The constructor checks the bounds, and takes a tenth of the time of `as_strided`.
    return np.ndarray(shape, source.dtype, source.ravel(order="K"), 0, strides)
