"""Operators that pick or place values by indices. NumPy does that, inside the program."""

from __future__ import annotations

from typing import Any

import numpy as np

from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph import views
from primdispatch.graph.arithmetic import host
from primdispatch.graph.nodes import Node, Unsupported
from primdispatch.onnx.graphs import Operation
from primdispatch.onnx.table.entries import S64, number, require_one_type, translates

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@translates("Gather")
def _gather(op: Operation, x: Node, indices: Node) -> Node:
    axis = views.axis_of(op.get("axis", 0), x.ndim)
    shape, size = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if indices.is_known and indices.size == 1:
        if not -size <= (index := number(indices)) < size:
            raise InvalidArguments(f"index {index} is not in axis {axis} of {x.shape}")
        return views.reshape(views.narrow(x, axis, index + size if index < 0 else index, 1), shape)
    return host(np.take, [x, indices], shape, x.dtype, [axis])


@translates("GatherElements")
def _gather_elements(op: Operation, x: Node, indices: Node) -> Node:
    axis = views.axis_of(op.get("axis", 0), x.ndim)
    return host(_picked, [x, indices], indices.shape, x.dtype, [axis])


def _picked(x: Array, indices: Array, axis: int) -> Any:
    return x[_along(indices, axis)]


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    cells = np.indices(indices.shape, sparse=True)
    return (*cells[:axis], indices, *cells[axis + 1 :])


@translates("GatherND")
def _gather_points(op: Operation, x: Node, indices: Node) -> Node:
    batch = op.get("batch_dims", 0)
    shape = (*indices.shape[:-1], *x.shape[batch + int(indices.shape[-1]) :])
    return host(_at_points, [x, indices], shape, x.dtype, [batch])


def _at_points(x: Array, indices: Array, batch: int) -> Any:
    images = np.indices(indices.shape[:-1], sparse=True)[:batch] if batch else ()
    picked = x[*images, *_coordinates(indices)]
    if not indices.shape[-1]:  # each point is the whole image
        picked = picked if batch else picked[(None,) * (indices.ndim - 1)]
        picked = np.broadcast_to(picked, (*indices.shape[:-1], *x.shape[batch:]))
    return picked


def _coordinates(points: Array) -> tuple[Array, ...]:
    return tuple([points[..., axis] for axis in range(points.shape[-1])])


@translates("ScatterND", "ScatterElements", "Scatter")
def _scatter(op: Operation, x: Node, indices: Node, updates: Node) -> Node:
    require_one_type(x, updates)
    axis = None if op.type == "ScatterND" else views.axis_of(op.get("axis", 0), x.ndim)
    reduction = op.get("reduction", "none")
    if (combine := _REDUCTIONS.get(reduction)) is None and reduction != "none":
        raise Unsupported(f"no primitive scatters with the reduction {reduction}")
    return host(_scattered, [x, indices, updates], x.shape, x.dtype, [axis, combine])


def _scattered(x: Array, indices: Array, updates: Array, axis: int | None, combine: Any) -> Array:
    result, places = x.copy(), _coordinates(indices) if axis is None else _along(indices, axis)
    if not places:  # each update is for the whole array
        result, places = result[None], (np.zeros(indices.shape[:-1], S64),)
    if combine:
        combine.at(result, places, updates)
    else:
        result[places] = updates
    return result.reshape(x.shape)


@translates("Trilu", reads_from=1)
def _triangle(op: Operation, x: Node, diagonal: Node | None = None) -> Node:
    function = np.triu if op.get("upper", 1) else np.tril
    return host(function, [x], x.shape, x.dtype, [number(diagonal) if diagonal else 0])


@translates("CumSum", reads_from=1)
def _running_sum(op: Operation, x: Node, given: Node) -> Node:
    axis, step = views.axis_of(int(number(given)), x.ndim), -1 if op.get("reverse") else 1
    terms = views.sliced(x, axis, step=step)
    if op.get("exclusive") and x.shape[axis]:
        terms = views.pad(terms, [(1, -1) if each == axis else (0, 0) for each in range(x.ndim)])
    return views.sliced(host(_sums, [terms], x.shape, x.dtype, [axis]), axis, step=step)


def _sums(x: Array, axis: int) -> Any:
    is_half = x.dtype.kind not in "iu" and x.itemsize < 4
    return x.cumsum(axis, np.float32 if is_half else x.dtype)


@translates("ArgMax", "ArgMin")
def _extreme_place(op: Operation, x: Node) -> Node:
    axis = views.axis_of(op.get("axis", 0), x.ndim)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    arguments = (np.argmax if op.type == "ArgMax" else np.argmin, axis, op.get("select_last_index"))
    places = host(_place, [x], shape, S64, arguments)
    return (
        views.reshape(places, (*shape[:axis], 1, *shape[axis:]))
        if op.get("keepdims", 1)
        else places
    )


def _place(x: Array, find: Any, axis: int, is_last: bool) -> Any:
    return x.shape[axis] - 1 - find(np.flip(x, axis), axis) if is_last else find(x, axis)
