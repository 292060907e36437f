"""Arithmetic on shapes and strides. Every call of a plan repeats it, so the results are kept."""

import functools
import math
from collections.abc import Sequence

Shape = tuple[int, ...]


def dense(shape: Shape, itemsize: int = 1, order: Sequence[int] | None = None) -> Shape:
    """`order` has the axes as they are stored, the outermost first."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@functools.lru_cache(1024)
def agree(shape: Shape, a: Shape, b: Shape) -> bool:
    return all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))


@functools.lru_cache(1024)
def transposed(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, Shape]:
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@functools.lru_cache(1024)
def bounds(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Of the bytes that the elements take, from the first element."""
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True) if n]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + itemsize


@functools.lru_cache(1024)
def reshaped(shape: Shape, strides: Shape, to: Shape) -> Shape | None:
    """None where no view has that shape."""
    if not math.prod(shape):
        return (0,) * len(to)
    runs: list[tuple[int, int]] = []  # (size, stride) of evenly spaced elements
    for size, step in zip(shape, strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * step:
            runs[-1] = (runs[-1][0] * size, step)
        elif size > 1:
            runs.append((size, step))
    result, left, step = [], 1, 0
    for size in reversed(to):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
