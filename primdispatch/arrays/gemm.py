"""A grouped matrix product through BLAS, in either layout, and what it costs."""

import math

import attrs
import numpy as np

from primdispatch.core.cost import Work
from primdispatch.core.problem import Layout, Problem
from primdispatch.desc.dtypes import Array


def native_layout(p: Problem) -> Layout:
    """BLAS can write either layout, so take the caller's."""
    return p.dst.layout or Layout.CHANNELS_LAST


def weights_order(layout: Layout) -> str:
    return "gdhwio" if layout is Layout.CHANNELS_LAST else "goidhw"


def grouped_product(p: Problem, layout: Layout, rows: Array, weights: Array, sums: Array) -> None:
    """`rows` is (g, pixels, depth) for channels-last, else (n, g, depth, pixels of an image)."""
    if layout is Layout.CHANNELS_LAST:
        out: Array = sums.reshape(-1, p.groups, p.oc).swapaxes(0, 1)
        np.matmul(rows, weights.reshape(p.groups, -1, p.oc), out=out)
    else:
        out = sums.transpose(0, 4, 1, 2, 3).reshape(p.batch, p.groups, p.oc, math.prod(p.out_size))
        np.matmul(weights.reshape(p.groups, p.oc, -1), rows, out=out)


def blas_work(count: int, rows: int, depth: int, columns: int, threads: int) -> Work:
    """`count` products of a rows x depth by a depth x columns matrix."""
    # BLAS copies both inputs into panels, clears the output, and threads only large products.
    elements = rows * depth + depth * columns + rows * columns
    padded_flops = 2 * (rows + 4) * (depth + 8) * (columns + 6)
    return Work(
        flops=count * (1.15 * padded_flops + 30_000),
        bytes=count * elements * 4,
        threads=threads if rows * depth * columns > 1_000_000 else 1,
    )


def with_copies(work: Work, p: Problem, elements: float, calls: float) -> Work:
    """Add NumPy calls that read and write this many elements in all."""
    return attrs.evolve(work, numpy_bytes=elements * p.arithmetic.itemsize, calls=calls)


def copy_cost(elements: int, run: int) -> float:
    """Elements of traffic that cost as much as copying these in contiguous runs of `run`."""
    return elements * (2 + 24 / max(run, 1))
