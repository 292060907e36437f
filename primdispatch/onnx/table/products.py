"""Convolutions and matrix products."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from primdispatch.desc.conv import output_size, transposed_size
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph import layers, views
from primdispatch.graph.arithmetic import binary, host
from primdispatch.graph.constants import computed, constant
from primdispatch.graph.nodes import Node, Unsupported
from primdispatch.onnx.graphs import Operation
from primdispatch.onnx.table.entries import require_one_type, translates
from primdispatch.onnx.table.reductions import reduced
from primdispatch.onnx.table.window import Window, window_of

_MOST_AXES = 5  # of an image that a primitive takes


@translates("Conv", "ConvTranspose")
def _conv(op: Operation, x: Node, weights: Node, bias: Node | None = None) -> Node:
    require_one_type(x, weights)
    transposed = op.type == "ConvTranspose"
    window = window_of(op.attributes, x.shape, tuple(map(int, weights.shape)), transposed)
    return convolved(x, weights, bias, window, transposed, constant(0, x.dtype))


def convolved(
    x: Node, weights: Node, bias: Node | None, window: Window, transposed: bool, filler: Node
) -> Node:
    """`filler` is the value that stands for 0 in `x`.

    Where there are too many spatial axes, the first is folded away: the outputs along it join the
    batch, and the taps the input channels. Each output is still one sum, rounded once.
    """
    if x.ndim <= _MOST_AXES:
        return layers.conv(x, weights, bias, **window, transposed=transposed)
    (batch, channels, size, *sizes), (first, second, taps, *kernel) = x.shape, weights.shape
    axis = (size, taps, window["stride"][0], window["dilation"][0])
    outputs = (transposed_size if transposed else output_size)(*axis, sum(window["padding"][0]))
    if outputs < 1:
        raise InvalidArguments(f"padding {window['padding']} crops the whole result of {x.shape}")
    cells = computed(_cells, *axis, window["padding"][0][0], outputs, transposed)
    blank = views.broadcast(views.reshape(filler, ()), (batch, channels, 1, *sizes))
    shape = (batch, channels, outputs, taps, *sizes)
    patches = host(np.take, [views.concatenate([x, blank], 2), cells], shape, x.dtype, [2])
    patches = views.reshape(
        views.moveaxis(patches, 2, 1), (batch * outputs, channels * taps, *sizes)
    )
    if transposed:
        weights = views.reshape(views.moveaxis(weights, 2, 1), (first * taps, second, *kernel))
    else:
        weights = views.reshape(weights, (first, second * taps, *kernel))
    rest = Window(
        stride=window["stride"][1:],
        dilation=window["dilation"][1:],
        padding=window["padding"][1:],
        groups=window["groups"],
    )
    result = convolved(patches, weights, bias, rest, transposed, filler)
    return views.moveaxis(views.reshape(result, (batch, outputs, *result.shape[1:])), 1, 2)


def _cells(
    size: int, taps: int, stride: int, dilation: int, before: int, outputs: int, transposed: bool
) -> Array:
    """The cell that each output reads at each tap, or `size` for none."""
    output, reach = np.arange(outputs)[:, None], np.arange(taps) * dilation
    cells, between = output * stride + reach - before, np.zeros((), int)
    if transposed:
        cells, between = np.divmod(output + before - reach, stride)
    return np.where((cells >= 0) & (cells < size) & (between == 0), cells, size)


@translates("MatMul")
def _matmul(op: Operation, a: Node, b: Node) -> Node:
    return _product(a, b)


def _product(a: Node, b: Node) -> Node:
    require_one_type(a, b)
    if a.is_float:
        return layers.matmul(a, b)
    # Wide integers would be summed as floats, which is not exact.
    return host(np.matmul, [a, b], layers.matmul_shape(a.shape, b.shape), a.dtype)


@translates("Gemm")
def _gemm(op: Operation, a: Node, b: Node, c: Node | None = None) -> Node:
    if not a.is_float:
        raise Unsupported("no primitive multiplies wide integers")
    a, b = (
        views.moveaxis(each, -1, -2) if op.get(flag) and each.ndim > 1 else each
        for each, flag in ((a, "transA"), (b, "transB"))
    )
    result, alpha, beta = _product(a, b), op.get("alpha", 1), op.get("beta", 1)
    result = result if alpha == 1 else binary("mul", result, alpha)
    if c is None or not beta:
        return result
    return binary("add", result, c if beta == 1 else binary("mul", c, beta))


@translates("Einsum")
def _einsum(op: Operation, *inputs: Node) -> Node:
    terms, wanted = _subscripts(op.attributes["equation"], inputs)
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("no primitive takes a diagonal")
    result, letters = inputs[0], terms[0]
    for index in range(1, len(inputs)):
        later = wanted + "".join(terms[index + 1 :])
        result, letters = _contracted(result, letters, inputs[index], terms[index], later)
    return _arranged(result, letters, list(wanted))


def _subscripts(equation: str, inputs: tuple[Node, ...]) -> tuple[list[str], str]:
    """A letter for each axis of each input, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    pairs = list(zip(left.split(","), inputs, strict=True))
    counts = [x.ndim - len(term.replace("...", "")) for term, x in pairs]
    batch = (string.digits + string.punctuation)[: max(counts)]
    terms = [
        term.replace("...", batch[len(batch) - count :])
        for (term, _), count in zip(pairs, counts, strict=True)
    ]
    if [len(term) for term in terms] != [x.ndim for x in inputs]:
        raise InvalidArguments(f"{equation!r} does not suit {[x.shape for x in inputs]}")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, right.replace("...", batch)


def _contracted(a: Node, left: str, b: Node, right: str, later: str) -> tuple[Node, str]:
    """The product, and its letters. `later` has those that are still needed."""
    batch = [c for c in left if c in right and c in later]
    summed = [c for c in left if c in right and c not in later]
    rows, columns = (
        "".join(c for c in own if c not in other and c in later)
        for own, other in ((left, right), (right, left))
    )
    if any(a.shape[left.index(c)] != b.shape[right.index(c)] for c in summed):
        raise Unsupported("no primitive broadcasts an axis that it sums over")
    product = _product(
        _arranged(a, left, [*batch, rows, "".join(summed)]),
        _arranged(b, right, [*batch, "".join(summed), columns]),
    )
    sizes = [*(a.shape[left.index(c)] for c in rows), *(b.shape[right.index(c)] for c in columns)]
    return views.reshape(product, (*product.shape[:-2], *sizes)), "".join(batch) + rows + columns


def _arranged(x: Node, letters: str, groups: list[str]) -> Node:
    """With one axis for each group of letters. Those in no group are summed over."""
    kept = [letters.index(c) for c in "".join(groups)]
    dropped = tuple(axis for axis in range(x.ndim) if axis not in kept)
    sizes: list[Any] = [math.prod(x.shape[letters.index(c)] for c in group) for group in groups]
    return views.reshape(views.transpose(reduced(x, "sum", dropped), (*kept, *dropped)), sizes)
