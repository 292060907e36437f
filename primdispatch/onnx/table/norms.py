"""Softmax and the norms."""

from __future__ import annotations

import functools
import math

import numpy as np

from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph import layers, views
from primdispatch.graph.arithmetic import binary, convert, host, unary
from primdispatch.graph.nodes import Node, Unsupported
from primdispatch.onnx.graphs import Operation
from primdispatch.onnx.table.entries import translates
from primdispatch.onnx.table.reductions import widened

_EPSILON = 1e-5


@translates("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: Operation, x: Node) -> Node:
    def along(lines: Node, axis: int) -> Node:
        if op.type == "Hardmax":
            return host(_first_maximum, [lines], lines.shape, lines.dtype, [axis])
        return layers.softmax(lines, axis, op.type == "LogSoftmax")

    is_flattened = op.version < 13
    axis = views.axis_of(op.get("axis", 1 if is_flattened else -1), x.ndim)
    if not is_flattened:
        return along(x, axis)
    lines = views.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return views.reshape(along(lines, axis), x.shape)


def _first_maximum(x: Array, axis: int) -> Array:
    result = np.zeros_like(x)
    np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


@translates("LayerNormalization", "RMSNormalization")
def _layer_norm(op: Operation, x: Node, scale: Node, shift: Node | None = None) -> Node:
    axes = range(views.axis_of(op.get("axis", -1), x.ndim), x.ndim)
    normed = layers.norm(x, axes, op.get("epsilon", _EPSILON), op.type == "LayerNormalization")
    return convert(layers.affine(normed, scale, shift), scale.dtype)


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(op: Operation, x: Node, *parameters: Node) -> Node:
    channels = int(x.shape[1])
    groups = op.get("num_groups", channels)
    if op.type == "GroupNormalization" and op.version < 21:  # they have one value for each group
        columns = (views.reshape(each, (groups, 1)) for each in parameters)
        parameters = tuple(views.broadcast(each, (groups, channels // groups)) for each in columns)
    normed = layers.group_norm(x, groups, op.get("epsilon", _EPSILON))
    return layers.affine(normed, *(layers.per_channel(x, each) for each in parameters))


@translates("BatchNormalization")
def _batch_norm(op: Operation, x: Node, scale: Node, shift: Node, mean: Node, spread: Node) -> Node:
    if op.get("training_mode") or len(op.outputs) > 1:
        raise Unsupported("it is in training mode")
    if x.ndim < 2 or scale.ndim != 1:
        raise Unsupported("its statistics are not for each channel")
    return layers.batch_norm(x, mean, spread, scale, shift, op.get("epsilon", _EPSILON))


@translates("LRN")
def _local_response(op: Operation, x: Node) -> Node:
    if (size := op.attributes["size"]) < 1:
        raise InvalidArguments(f"size must be at least 1, got {size}")
    pads = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = views.pad(unary(widened(x), "square"), pads)
    shifted = (views.narrow(squares, 1, start, x.shape[1]) for start in range(size))
    sums = functools.reduce(functools.partial(binary, "add"), shifted)
    base = unary(sums, "linear", op.get("alpha", 1e-4) / size, op.get("bias", 1.0))
    factor = unary(binary("mul", unary(base, "log"), -op.get("beta", 0.75)), "exp")
    return binary("mul", factor, x, x.dtype)
