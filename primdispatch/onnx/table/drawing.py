"""Random numbers. With a `seed`, each session draws the same ones, and each run goes on drawing."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from primdispatch.core.strides import Shape
from primdispatch.graph import arithmetic, layers
from primdispatch.graph.constants import constant
from primdispatch.graph.nodes import Node
from primdispatch.onnx.graphs import RANDOM, Operation
from primdispatch.onnx.table.entries import F32, dtype_of, translates

_generators: weakref.WeakKeyDictionary[Operation, Any] = weakref.WeakKeyDictionary()


@translates(*RANDOM)
def _random(op: Operation, like: Node | None = None) -> Node:
    shape = like.shape if like else op.attributes["shape"]
    dtype = dtype_of(op.get("dtype")) if op.get("dtype") else like.dtype if like else F32
    seed = None if op.get("seed") is None else int(np.float32(op.get("seed")).view(np.uint32))
    generator = _generators.setdefault(op, np.random.default_rng(seed))
    if "Normal" in op.type:
        draw, scale, shift = generator.standard_normal, op.get("scale", 1), op.get("mean", 0)
    else:
        draw, scale, shift = (
            generator.random,
            op.get("high", 1) - op.get("low", 0),
            op.get("low", 0),
        )
    drawn = dtype if dtype.itemsize == 8 else F32
    values = arithmetic.host(_drawn, [], shape, drawn, (draw, tuple(shape), drawn), is_pure=False)
    if (scale, shift) != (1, 0):
        values = layers.affine(values, constant(scale, drawn), constant(shift, drawn))
    return arithmetic.convert(values, dtype)


def _drawn(draw: Any, shape: Shape, dtype: Any) -> Any:
    return draw(shape, dtype)
