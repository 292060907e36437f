"""For kernels whose tasks are runs of whole pixels, each with a run-time number of channels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from primdispatch.backends.cpu.jit.builder import Builder, Lanes
from primdispatch.backends.cpu.jit.values import Int
from primdispatch.backends.cpu.kernels.executor import Tasks
from primdispatch.core.counting import ceil_div
from primdispatch.core.strides import Shape

_LEAST_VALUES = 8192  # in a task: they take as long as handing it to another thread
_TASKS_PER_THREAD = 8


def cut_pixels(values: int, extent: Shape, threads: int, scratch_bytes: int = 0) -> Tasks:
    """`values` are read for each pixel."""
    pixels = math.prod(extent)
    each = max(ceil_div(pixels, threads * _TASKS_PER_THREAD), ceil_div(_LEAST_VALUES, values))
    return Tasks(ceil_div(pixels, each), scratch_bytes, {"pixels": pixels, "task_pixels": each})


def own_pixels(k: Builder) -> tuple[Int, Int]:
    """The first pixel of this task, and the one after its last."""
    first = k.index * k.arg("task_pixels")
    return first, (first + k.arg("task_pixels")).at_most(k.arg("pixels"))


def channel_runs(k: Builder, vectors: int) -> Iterator[tuple[Int, int, Lanes]]:
    """Yields (first channel, vectors, lanes): in a loop over long runs, then for single vectors."""
    channels, width = k.arg("channels"), vectors * k.lanes
    whole = channels - channels % width if vectors > 1 else k.integer(0)
    if vectors > 1:
        with k.loop(whole, step=width) as channel:
            yield channel, vectors, None
    for channel, lanes in k.vectors_of(channels, whole):
        yield channel, 1, lanes
