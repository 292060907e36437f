"""What each operator computes, from (the node's attributes, the fields of `Attr`, its inputs)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primdispatch.api.functions import conv, conv_transpose, matmul
from primdispatch.core.types import S32_MAX, integer_range
from primdispatch.desc import quantisation
from primdispatch.desc.dtypes import BYTES, Array, dtype_name, type_name
from primdispatch.desc.tags import MAX_DIMS
from primdispatch.errors import InvalidArguments
from primdispatch.onnx import many_axes
from primdispatch.onnx.window import Window, window_of

Fields = Mapping[str, Any]


def _conv(node: Fields, attr: Fields, x: Array, w: Array, bias: Array | None = None) -> Any:
    window = window_of(node, x.shape, w.shape, transposed=False)
    return _convolved(attr, x, w, bias, window, transposed=False)


def _conv_transpose(
    node: Fields, attr: Fields, x: Array, w: Array, bias: Array | None = None
) -> Any:
    window = window_of(node, x.shape, w.shape, transposed=True)
    return _convolved(attr, x, w, bias, window, transposed=True)


def _convolved(
    attr: Fields, x: Array, w: Array, bias: Array | None, window: Window, transposed: bool
) -> Any:
    if x.ndim - 2 <= many_axes.MAX_SPATIAL_AXES:
        return (conv_transpose if transposed else conv)(x, w, bias, **window, **attr)
    zero = quantisation.src_zero_point(attr.get("src_zero_point")) or 0
    quantisation.check_zero_point("src_zero_point", zero, dtype_name("the input", x.dtype))
    patches, weights, rest = many_axes.gathered(x, w, window, transposed, zero)
    y = _convolved(attr, patches, weights, bias, rest, transposed)
    outputs = many_axes.first_outputs(x.shape[2], w.shape[2], window, transposed)
    return np.ascontiguousarray(y.reshape(len(x), outputs, *y.shape[1:]).swapaxes(1, 2))


def _conv_integer(node: Fields, attr: Fields, *inputs: Any) -> Any:
    return _conv_sums(node, attr, *inputs).astype(np.int32, copy=False)


def _qlinear_conv(node: Fields, attr: Fields, *inputs: Any) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = _conv_sums(node, attr, x, w, x_zero, w_zero, *bias)
    per_channel = w_scale.reshape(-1, *(1,) * (x.ndim - 2))
    return _requantised(sums, x_scale, per_channel, y_scale, y_zero)


def _conv_sums(
    node: Fields,
    attr: Fields,
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    bias: Array | None = None,
) -> Any:
    _check_bytes(x, w)
    fields = _integer_fields(x, w, x_zero, w_zero, terms=math.prod(w.shape[1:]))
    return _conv(node, {**attr, **fields}, x, w, bias)


def _matmul(node: Fields, attr: Fields, a: Array, b: Array) -> Any:
    # ONNX allows 32-bit and 64-bit integers here. We would sum them as floats, which is not exact.
    return np.matmul(a, b) if a.dtype.kind in "iu" else _product(attr, a, b)


def _product(attr: Fields, a: Array, b: Array) -> Any:
    if max(a.ndim, b.ndim) <= MAX_DIMS:
        return matmul(a, b, **attr)
    left, right, shape = many_axes.stacked(a[None] if a.ndim == 1 else a, _column(b))
    return _as_product(matmul(left, right, **attr).reshape(shape), a, b)


def _matmul_integer(
    node: Fields,
    attr: Fields,
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
) -> Any:
    return _as_product(_sums(attr, a, b, a_zero, b_zero), a, b).astype(np.int32, copy=False)


def _qlinear_matmul(node: Fields, attr: Fields, *inputs: Any) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = _sums(attr, a, b, a_zero, b_zero)
    return _as_product(_requantised(sums, _column(a_scale), b_scale, y_scale, y_zero), a, b)


def _sums(attr: Fields, a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Any:
    """As matrices. Zero points for each row or matrix, which `matmul` lacks, come off after."""
    _check_bytes(a, b)
    a, b = a[None] if a.ndim == 1 else a, _column(b)
    if b_zero is not None and b_zero.size not in (1, *b_zero.shape[-1:]):
        row_sums = _sums(attr, a, np.ones((a.shape[-1], 1), np.int8), a_zero, None)
        return _less(_sums(attr, a, b, a_zero, None), row_sums, b_zero)
    if a_zero is not None and a_zero.size > 1:
        column_sums = _sums(attr, np.ones((1, a.shape[-1]), np.int8), b, None, b_zero)
        return _less(_sums(attr, a, b, None, b_zero), column_sums, _column(a_zero))
    src_zero, weights_zero = (None if zero is None else zero.ravel() for zero in (a_zero, b_zero))
    fields = _integer_fields(a, b, src_zero, weights_zero, terms=a.shape[-1])
    return _product({**attr, **fields}, a, b)


def _integer_fields(
    src: Array, weights: Array, src_zero: Array | None, weights_zero: Array | None, terms: int
) -> Fields:
    """The fields of `Attr` for exact sums. Those that could pass s32 are asked for as s64."""
    low, high = integer_range(dtype_name("src", src.dtype))
    largest_value = max(-low, high) if src_zero is None else high - low
    points = 0 if weights_zero is None else weights_zero.reshape(-1, 1).astype(np.int64)
    extremes = np.subtract(integer_range(dtype_name("weights", weights.dtype)), points)
    largest_weight = int(np.abs(extremes).max(initial=0))
    return {
        "src_zero_point": src_zero,
        "weights_zero_point": weights_zero,
        "dst_dtype": "s32" if largest_value * largest_weight * terms <= S32_MAX else "s64",
    }


def _as_product(matrices: Array, a: Array, b: Array) -> Array:
    """Without the axis that a vector was given."""
    return matrices.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


def _check_bytes(*arrays: Array) -> None:
    for array in arrays:
        if type_name(array.dtype) not in BYTES:
            raise InvalidArguments(f"quantised tensors must be int8 or uint8, got {array.dtype}")


def _column(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 else values


def _fitted(values: Array, sums: Array) -> Array:
    """Scales or zero points, which must not add to the result's shape."""
    try:
        np.broadcast_to(values := values.reshape(()) if values.size == 1 else values, sums.shape)
    except ValueError:
        raise InvalidArguments(
            f"scales or zero points of shape {values.shape} do not suit the result's {sums.shape}"
        ) from None
    return values


def _less(sums: Array, totals: Array, zero_points: Array) -> Any:
    return sums - totals * _fitted(zero_points, sums).astype(np.int64)


def _requantised(sums: Array, first: Array, second: Array, scale: Array, zero: Array) -> Array:
    """ONNX adds the zero point after rounding. `dst_zero_point` comes before, so ties differ."""
    _check_bytes(zero)
    first, second, scale, point = (
        _fitted(values, sums).astype(np.float32) for values in (first, second, scale, zero)
    )
    result, limits = np.array(sums, np.float32), np.iinfo(zero.dtype)
    result *= first * second / scale
    np.rint(result, out=result)
    result += point
    return np.clip(result, limits.min, limits.max, out=result).astype(zero.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "ConvInteger": _conv_integer,
    "QLinearConv": _qlinear_conv,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _qlinear_matmul,
}
