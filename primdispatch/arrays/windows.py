"""Copying the source cells that a box of outputs reads, with the padding filled in."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from primdispatch.arrays.blocked import Data
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array

Copy = Callable[[Array, Array], None]


def numpy_copy(target: Array, source: Array) -> None:
    np.copyto(target, source, casting="unsafe")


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


def gather(
    out: Array,
    src: Data,
    images: slice,
    windows: Sequence[range],
    mode: str = "zeros",
    copy: Copy = numpy_copy,
) -> None:
    """Fill `out` with `src[images, *windows]`, where the windows may reach past the edges."""
    sizes = src.shape[1:4]
    if mode == "zeros":
        for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), start=1):
            leading = (slice(None),) * axis
            if window.start < 0:
                out[*leading, : -window.start] = 0
            if window.stop > size:
                out[*leading, max(0, size - window.start) :] = 0
    for runs in itertools.product(*map(_runs, windows, sizes, (mode,) * 3)):
        targets, cells, directions = zip(*runs, strict=True)
        piece = src[images, *cells]
        if -1 in directions:
            piece = piece[:, *(slice(None, None, direction) for direction in directions)]
        copy(out[:, *targets], piece)


def padded(out: Array, src: Array, p: Problem) -> Array:
    """Fill `out` with the source, starting at the first cell that `p` reads."""
    windows = [range(-pad, size - pad) for pad, size in zip(p.pad_l, out.shape[1:4], strict=True)]
    gather(out, src, slice(None), windows)
    return out


def sliding(source: Array, out_size: Sequence[int], p: Problem) -> Array:
    """A view (n, od, oh, ow, kd, kh, kw, c) of a source that has its padding."""
    image, *space, channel = source.strides
    between_outputs = (step * stride for step, stride in zip(space, p.strides, strict=True))
    between_taps = (step * dilation for step, dilation in zip(space, p.dilation, strict=True))
    return np.lib.stride_tricks.as_strided(
        source,
        (source.shape[0], *out_size, *p.kernel, source.shape[-1]),
        (image, *between_outputs, *between_taps, channel),
        writeable=False,
    )
