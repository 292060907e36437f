"""The sums of a convolution, straight from the definition."""

import itertools

import numpy as np

from primdispatch.core.counting import ceil_div
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array


def direct_sums(p: Problem, src: Array, weights: Array, sums: Array) -> None:
    """sums[n, o, g, oc] = sum over k and ic of src[n, o*s - pad + k*d, g, ic] * w[g, oc, ic, k].

    Python loops over the taps or over the outputs, whichever are fewer.
    """
    src = src.reshape(*src.shape[:4], p.groups, p.ic)
    sums = sums.reshape(*sums.shape[:4], p.groups, p.oc)  # splitting an axis never copies
    weights = np.moveaxis(weights, (3, 4, 5), (0, 1, 2))
    sums[...] = 0
    if p.taps <= p.pixels:
        for tap in itertools.product(*map(range, p.kernel)):
            outputs, cells = _inside(p, tap, p.dilation, p.strides, p.out_size)
            x = np.moveaxis(src[:, *cells], -2, 0).astype(sums.dtype, order="C")
            w = weights[tap].astype(sums.dtype)
            products = x.reshape(p.groups, -1, p.ic) @ w.swapaxes(1, 2)
            sums[:, *outputs] += np.moveaxis(products.reshape(*x.shape[:-1], p.oc), 0, -2)
    else:
        for output in itertools.product(*map(range, p.out_size)):
            taps, cells = _inside(p, output, p.strides, p.dilation, p.kernel)
            x, w = src[:, *cells], weights[tuple(taps)]
            total = np.einsum("ndhwgi,dhwgoi->ngo", x, w, dtype=np.float64, casting="unsafe")
            np.moveaxis(sums, 0, 3)[output] = total


def _inside(
    p: Problem,
    fixed: tuple[int, ...],
    fixed_steps: tuple[int, ...],
    steps: tuple[int, ...],
    counts: tuple[int, ...],
) -> tuple[list[slice], list[slice]]:
    """On each axis, the i whose cell `fixed * fixed_step - pad + i * step` is in the source."""
    indices, cells = [], []
    for axis, step in enumerate(steps):
        origin = fixed[axis] * fixed_steps[axis] - p.pad_l[axis]
        first = max(0, ceil_div(-origin, step))
        stop = max(first, min(counts[axis], ceil_div(p.in_size[axis] - origin, step)))
        indices.append(slice(first, stop))
        cells.append(slice(origin + first * step, origin + stop * step, step))
    return indices, cells
