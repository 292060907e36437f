"""Reductions. Integers, products and empty axes go to NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from primdispatch.desc.dtypes import Array
from primdispatch.graph import arithmetic, views
from primdispatch.graph.arithmetic import convert, unary
from primdispatch.graph.nodes import Node
from primdispatch.onnx.graphs import Operation
from primdispatch.onnx.table.entries import F32, integers, translates

_PLAIN = {f"Reduce{kind.title()}": kind for kind in ("sum", "mean", "max", "min", "prod")}
# Sums, with the function before and the one after.
_SUMS = {
    "ReduceL1": ("abs", None),
    "ReduceL2": ("square", "sqrt"),
    "ReduceSumSquare": ("square", None),
    "ReduceLogSum": (None, "log"),
}


def widened(x: Node) -> Node:
    """Squares pass the range of f16."""
    return convert(x, F32) if x.is_float and x.dtype.itemsize == 2 else x


@translates(*_PLAIN, *_SUMS, reads_from=1)
def _reduce(op: Operation, x: Node, given: Node | None = None) -> Node:
    listed = integers(op, "axes", given) or range(0 if op.get("noop_with_empty_axes") else x.ndim)
    axes = tuple(sorted({views.axis_of(axis, x.ndim) for axis in listed}))
    if op.type in _PLAIN:
        result = reduced(x, _PLAIN[op.type], axes)
    else:
        before, after = _SUMS[op.type]
        arithmetic.require_floats(op.type, x)
        result = reduced(unary(widened(x), before) if before else x, "sum", axes)
        result = convert(unary(result, after) if after else result, x.dtype)
    if op.get("keepdims", 1):
        return result
    return views.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def reduced(x: Node, kind: str, axes: tuple[int, ...]) -> Node:
    """The axes stay, with size 1."""
    if not axes:
        return x
    if x.is_float and kind != "prod" and all(x.shape[axis] for axis in axes):
        return arithmetic.reduce(x, kind, axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return arithmetic.host(_on_numpy, [x], shape, x.dtype, (kind, axes))


def _on_numpy(x: Array, kind: str, axes: tuple[int, ...]) -> Any:
    if kind in ("max", "min"):
        lowest, highest = (False, True) if x.dtype == bool else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        return getattr(x, kind)(axes, keepdims=True, initial=lowest if kind == "max" else highest)
    total = (x.prod if kind == "prod" else x.sum)(axes, keepdims=True)
    return (total / (x.size // max(total.size, 1)) if kind == "mean" else total).astype(x.dtype)


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Operation, x: Node) -> Node:
    return reduced(x, "max" if "Max" in op.type else "mean", tuple(range(2, x.ndim)))
