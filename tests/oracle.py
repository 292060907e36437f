"""Convolution and post-ops in float64, from their definitions. It never imports the library.

Data is (n, c, *spatial), weights are (oc, ic / groups, *kernel), `stride` and `dilation` have an
integer per axis, and `padding` has a (before, after) pair per axis.
"""

import math

import numpy as np

_NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


def _cells(size, taps, stride, dilation, padding, mode):
    """[output, tap] is the source cell that is read, or -1 for a zero."""
    before, after = padding
    grown = (max(before, 0), max(after, 0))
    if mode == "zeros":
        line = np.pad(np.arange(size), grown, constant_values=-1)
    else:
        line = np.pad(np.arange(size), grown, _NUMPY_MODES.get(mode, mode))
    line = line[max(-before, 0) :][: size + before + after]
    starts = np.arange(0, len(line) - (taps - 1) * dilation, stride)
    return line[starts[:, None] + dilation * np.arange(taps)]


def conv(x, w, b=None, *, stride=None, dilation=None, padding=None, mode="zeros", groups=1):
    rank = x.ndim - 2
    window = (stride or (1,) * rank, dilation or (1,) * rank, padding or ((0, 0),) * rank)
    cells = [_cells(*axis, mode) for axis in zip(x.shape[2:], w.shape[2:], *window, strict=True)]
    size = [len(axis) for axis in cells]
    x = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(0, 1)] * rank)  # so that cell -1 is zero
    x = x.reshape(len(x), groups, w.shape[1], *x.shape[2:])
    w = w.astype(np.float64).reshape(groups, -1, *w.shape[1:])
    y = np.zeros((len(x), groups, w.shape[1], *size))
    with np.errstate(all="ignore"):
        for tap in np.ndindex(w.shape[3:]):
            read = np.ix_(*(axis[:, k] for axis, k in zip(cells, tap, strict=True)))
            y += np.einsum("ngi...,goi->ngo...", x[..., *read], w[..., *tap])
    y = y.reshape(len(x), groups * w.shape[1], *size)
    return y if b is None else y + b.astype(np.float64).reshape(-1, *(1,) * rank)


def conv_at(points, x, w, *, stride, dilation, padding, groups):
    """(points, oc) for outputs given as (image, *position), without a whole copy of a tensor."""
    window = zip(x.shape[2:], w.shape[2:], stride, dilation, padding, strict=True)
    cells = [_cells(*axis, "zeros") for axis in window]
    image, *position = np.transpose(points)
    first, *others = (axis[at] for axis, at in zip(cells, position, strict=True))
    # Each of the other axes' taps gets an array axis of its own, after the points'.
    others = [
        taps.reshape(len(points), *(-1 if a == axis else 1 for a in range(len(others))))
        for axis, taps in enumerate(others)
    ]
    lone = (-1,) + (1,) * len(others)
    y = np.zeros((groups, len(points), len(w) // groups))
    for tap in range(w.shape[2]):
        read = np.broadcast_arrays(first[:, tap].reshape(lone), *others)
        values = np.moveaxis(x, 1, -1)[image.reshape(lone), *read].astype(np.float64)
        values[np.min(read, axis=0) < 0] = 0
        values = values.reshape(len(points), -1, groups, w.shape[1]).transpose(2, 0, 1, 3)
        factors = np.moveaxis(w[:, :, tap], 1, -1).astype(np.float64, order="C")
        factors = factors.reshape(groups, y.shape[2], -1).transpose(0, 2, 1)
        y += values.reshape(groups, len(points), -1) @ factors
    return y.transpose(1, 0, 2).reshape(len(points), -1)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


_erf = np.vectorize(math.erf, otypes=[np.float64])

ELTWISE = {
    "relu": lambda x, a=0: np.where(x < 0, a * x if a else 0, x),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, a=0.01: np.where(x < 0, a * x, x),
    "clip": lambda x, a=-np.inf, b=np.inf: np.clip(x, a, b),
    "linear": lambda x, a=1, b=0: a * x + b,
    "elu": lambda x, a=1: np.where(x > 0, x, a * np.expm1(x)),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x, a=1: x * _sigmoid(a * x),
    "hardswish": lambda x, a=1 / 6, b=0.5: x * np.clip(a * x + b, 0, 1),
    "hardsigmoid": lambda x, a=1 / 6, b=0.5: np.clip(a * x + b, 0, 1),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "prelu": lambda x, y: np.where(x >= 0, x, x * y),
}


def post_op(name, x, *arguments):
    """The arguments are an activation's parameters, or a binary operation's second input."""
    with np.errstate(all="ignore"):
        return (ELTWISE | BINARY)[name](np.asarray(x, np.float64), *arguments)
