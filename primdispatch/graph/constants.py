"""Nodes that are known before any call. They are computed when needed, and not kept."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from primdispatch.backends.numpy.epilogue import NumpyMath
from primdispatch.core.epilogue import Result, lower
from primdispatch.core.post_ops import Formula, apply_formulas
from primdispatch.core.types import converted
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.graph.nodes import Node
from primdispatch.graph.sizes import Dim, Size, Values, fixed, hinted, resolved, settled, tape_of

_KEYED_BY_VALUE = 64  # elements; larger arrays go by their identity
_FEW = 1000  # elements
_NUMPY_PADDING = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def constant(value: Any, dtype: Any = None) -> Node:
    """An array, or a number, which may be a `Size`. The array must never change.

    Graphs share packed weights only if they are given the very same array.
    """
    if isinstance(value, Size):
        return computed(lambda number: np.asarray(number, dtype), value)
    array = np.asarray(value, dtype)
    return Node("constant", {}, array.shape, array.dtype, {"array": array}, origins=())


def of_sizes(numbers: Sequence[Dim], shape: tuple[int, ...], dtype: Any) -> Node:
    """A small array of numbers, among which there may be sizes. `elements` gives them back."""
    numbers = tuple(map(settled, numbers))
    if tape_of(numbers) is None:
        return constant(np.array(numbers, dtype).reshape(shape))
    return Node("sizes", {}, shape, np.dtype(dtype), {"numbers": numbers}, origins=())


def computed(function: Callable[..., Any], *arguments: Any) -> Node:
    """The array that a pure function gives for sizes, known nodes and other values."""
    tape = tape_of(arguments)
    if tape is None:
        return constant(function(*resolved(arguments, ())))
    array = tape.apply(lambda *given: np.asarray(function(*given)), *arguments)
    fixed(tape.apply(operator.attrgetter("ndim", "dtype"), array))
    shape = [tape.apply(np.size, array, axis) for axis in range(array.hint.ndim)]
    # As with the inputs' sizes, 0 and 1 change too much to stay open.
    dims = tuple(size.fixed() if size.hint < 2 else size for size in shape)
    return Node("constant", {}, dims, array.hint.dtype, {"array": array}, origins=())


def elements(node: Node) -> list[Dim]:
    """The numbers of a small node that is known."""
    if node.tape is None:
        return list(evaluate(node).ravel().tolist())
    if node.op == "sizes":
        return list(map(settled, node.keywords["numbers"]))
    flat = node.tape.apply(lambda array: array.ravel().tolist(), node)
    return [node.tape.apply(operator.getitem, flat, index) for index in range(fixed(node.size))]


def scalar(node: Node) -> float | None:
    """The value of a constant with one element."""
    return float(evaluate(node).item()) if node.is_constant and node.size == 1 else None


def fixed_scalar(node: Node) -> float | None:
    """As `scalar`, but one that sizes decide counts too, and is guarded."""
    if node.is_known and hinted(node.size) == 1 and node.size == 1:
        return float(elements(node)[0])
    return None


def key_of(node: Node) -> Hashable:
    """Equal for constants that are computed alike from the same arrays."""
    if node.op == "constant":
        array = node.keywords["array"]
        if array.size <= _KEYED_BY_VALUE:
            return array.shape, array.dtype, array.tobytes()
        return _Identity(array)
    inputs = map(key_of, node.inputs.values())
    return node.op, node.shape, node.dtype, node.post_ops, *node.keywords.values(), *inputs


class _Identity:
    """It keeps the array alive, so that no other gets its address."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __hash__(self) -> int:
        return id(self._array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._array is self._array


def evaluate(node: Node, values: Values = (), found: dict[Node, Array] | None = None) -> Array:
    """`found` has the arrays of nodes that were evaluated before, and gains this one's."""
    if node.op == "constant" and node.tape is None:
        return np.asarray(node.keywords["array"])
    with np.errstate(all="ignore"):
        return _evaluated(node, values, {} if found is None else found)


def _evaluated(node: Node, values: Values, found: dict[Node, Array]) -> Array:
    if (result := found.get(node)) is None:
        inputs = {role: _evaluated(each, values, found) for role, each in node.inputs.items()}
        shape, keywords = node.shape, node.keywords
        if node.tape:
            shape, keywords = resolved(shape, values), keywords and resolved(keywords, values)
        result = np.asarray(result_of(node, shape, keywords, inputs))
        found[node] = result = (
            result if result.dtype == node.dtype else converted(result, node.dtype)
        )
    return result


def result_of(node: Node, shape: Any, keywords: dict[str, Any], inputs: dict[str, Array]) -> Any:
    """The node's values from those of its inputs, in any type."""
    match node.op:
        case "constant":
            return keywords["array"]
        case "sizes":
            return np.array(keywords["numbers"], node.dtype).reshape(shape)
        case "reshape":
            return inputs["src"].reshape(shape)
        case "transpose":
            return inputs["src"].transpose(keywords["order"])
        case "slice":
            return inputs["src"][_index_of(keywords, shape)]
        case "broadcast":
            return np.broadcast_to(inputs["src"], shape)
        case "concatenate":
            return np.concatenate(list(inputs.values()), keywords["axis"])
        case "pad":
            mode: Any = _NUMPY_PADDING.get(keywords["mode"], keywords["mode"])
            filler = {"constant_values": keywords["value"]} if mode == "constant" else {}
            return np.pad(inputs["src"], keywords["pads"], mode, **filler)
        case "reduce":
            combine = getattr(np, keywords["kind"])
            return combine(inputs["src"].astype(np.float64), keywords["axes"], keepdims=True)
        case "dequantise":
            src, zero_point, scale = (inputs[role] for role in ("src", "zero_point", "scale"))
            return (src.astype(np.int64) - zero_point).astype(np.float32) * scale
        case "host":
            return keywords["function"](*inputs.values(), *keywords["arguments"])
    return np.broadcast_to(chain(node, inputs), shape)


def _index_of(keywords: dict[str, Any], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """That of a slice node."""
    start, step, axis = keywords["start"], keywords["step"], keywords["axis"]
    stop = start + shape[axis] * step
    cells = slice(start, stop if stop >= 0 else None, step) if shape[axis] else slice(0)
    return (*(slice(None),) * axis, cells)


class _Math(NumpyMath):
    def function(self, name: str, x: Any) -> Any:
        if name.startswith("erf") and x.size <= _FEW:  # importing SciPy would take longer
            return np.vectorize(getattr(math, name), [x.dtype])(x)
        return super().function(name, x)


def chain(node: Node, inputs: dict[str, Array]) -> Array:
    """The values of an elementwise node, before they are rounded to its type."""
    if not node.post_ops:
        return inputs["src"]
    dtype = np.result_type(np.float32, inputs["src"].dtype if inputs["src"].itemsize > 2 else "f4")
    epilogue = lower(Attr(post_ops=node.post_ops), None, Result((1,), "f32", 0, "f32"))

    def read(formula: Formula) -> Array:
        return inputs[str(formula.role)].astype(dtype, copy=False)

    values = inputs["src"].astype(dtype, copy=False)
    return np.asarray(apply_formulas(_Math(), values, epilogue.formulas, epilogue.parameters, read))
