"""Nodes with more axes than the library takes, as equal problems with fewer.

A convolution loses its first spatial axis: the outputs along it join the batch, and the taps along
it join the input channels. Each output is still one sum, rounded once.
"""

import math

import numpy as np

from primdispatch.desc import checks
from primdispatch.desc.conv import output_size, transposed_size
from primdispatch.desc.dtypes import Array
from primdispatch.desc.matmul import product_shape
from primdispatch.errors import InvalidArguments
from primdispatch.onnx.window import Window

MAX_SPATIAL_AXES = 3

Shape = tuple[int, ...]


def without_first_axis(
    src: Shape, weights: Shape, window: Window, transposed: bool
) -> tuple[Shape, Shape, Window]:
    """The shapes of the source and the weights, and the window, with one spatial axis fewer."""
    (batch, channels, size, *sizes), (first, second, taps, *kernel) = src, weights
    if channels != (wanted := first if transposed else second * window["groups"]):
        raise InvalidArguments(
            f"input {src} has {channels} channels, but the weights take {wanted}"
        )
    outputs = first_outputs(size, taps, window, transposed)
    leading = (first * taps, second) if transposed else (first, second * taps)
    rest = Window(
        stride=window["stride"][1:],
        dilation=window["dilation"][1:],
        padding=window["padding"][1:],
        groups=window["groups"],
    )
    return (batch * outputs, channels * taps, *sizes), (*leading, *kernel), rest


def first_outputs(size: int, taps: int, window: Window, transposed: bool) -> int:
    """The length of the result's first spatial axis."""
    size_of = transposed_size if transposed else output_size
    stride, dilation, padding = window["stride"][0], window["dilation"][0], window["padding"][0]
    outputs = size_of(size, taps, stride, dilation, sum(padding))
    return checks.integer("the result's first spatial size", outputs, least=1)


def gathered(
    src: Array, weights: Array, window: Window, transposed: bool, zero: int
) -> tuple[Array, Array, Window]:
    """The arrays that `without_first_axis` describes. Padding holds `zero`."""
    src_shape, weights_shape, rest = without_first_axis(
        src.shape, weights.shape, window, transposed
    )
    (batch, channels, size, *sizes), taps = src.shape, weights.shape[2]
    stride, dilation, (before, _) = window["stride"][0], window["dilation"][0], window["padding"][0]
    outputs = first_outputs(size, taps, window, transposed)
    patches = np.full((batch, outputs, channels, taps, *sizes), zero, src.dtype)
    for output, tap in np.ndindex(outputs, taps):
        if transposed:
            cell, between = divmod(output + before - tap * dilation, stride)
        else:
            cell, between = output * stride + tap * dilation - before, 0
        if 0 <= cell < size and not between:
            patches[:, output, :, tap] = src[:, :, cell]
    weights = weights.swapaxes(1, 2) if transposed else weights
    return patches.reshape(src_shape), weights.reshape(weights_shape), rest


def stacked_shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The shapes of a product's factors, with all their batch axes made one."""
    count = math.prod(_result_shape(a, b)[:-2])
    is_shared = math.prod(b[:-2]) == 1
    return (count, *a[-2:]), (1 if is_shared else count, *b[-2:])


def stacked(a: Array, b: Array) -> tuple[Array, Array, Shape]:
    """The arrays that `stacked_shapes` describes, and the shape to give their product."""
    shape = _result_shape(a.shape, b.shape)
    a_shape, b_shape = stacked_shapes(a.shape, b.shape)
    a = np.broadcast_to(a, shape[:-2] + a.shape[-2:])
    if b_shape[0] != 1:
        b = np.broadcast_to(b, shape[:-2] + b.shape[-2:])
    return a.reshape(a_shape), b.reshape(b_shape), shape


def _result_shape(a: Shape, b: Shape) -> Shape:
    return product_shape((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b)
