"""A primitive fitted to a caller's arrays: what single calls and plans share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from primdispatch.api.describe import Description, Request
from primdispatch.api.describe_conv import (
    describe_backward_data,
    describe_backward_weights,
    describe_forward,
)
from primdispatch.api.describe_matmul import describe_matmul
from primdispatch.api.inputs import expect
from primdispatch.api.operands import binaries, fitted
from primdispatch.api.placement import as_operand, as_output
from primdispatch.arrays.blocked import converted
from primdispatch.arrays.buffers import Shape, aligned_empty
from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.post_ops import Sum
from primdispatch.desc.quantisation import PER_CALL, check_zero_point
from primdispatch.dispatch import verbose
from primdispatch.dispatch.constants import Values
from primdispatch.dispatch.primitive import primitive_for
from primdispatch.errors import InvalidArguments
from primdispatch.gpu.arrays import DeviceArray, on_host
from primdispatch.gpu.libraries import empty_like
from primdispatch.gpu.strides import dense

_DESCRIBE: dict[str, Callable[[Request], Description]] = {
    "conv": describe_forward,
    "conv_transpose": describe_forward,
    "matmul": describe_matmul,
    "conv_backward_data": describe_backward_data,
    "conv_backward_weights": describe_backward_weights,
}


class Call:
    def __init__(self, request: Request) -> None:
        description = _DESCRIBE[request.options.operation](request)
        desc, usage = description.desc, description.usage
        self.request, self.views = request, description.views
        self.primitive = primitive_for(desc, description.attr, usage)
        self.execution, self.engine = self.primitive.execution, description.attr.engine
        self.run_unpacked = verbose.timed(self.execution.run_unpacked, self.primitive.report)
        self.is_dense = not (usage.irregular_src or usage.irregular_dst)
        self.binaries = binaries(description.post_ops)
        self.needs_out = any(isinstance(op, Sum) for op in description.post_ops)
        self.out_shape = description.out_shape
        self.out_dtype = NUMPY_DTYPES[self.execution.problem.dst.dtype]
        self._weights_dtype = NUMPY_DTYPES[desc.weights.dtype]
        self._bias_dtype = NUMPY_DTYPES[desc.bias.dtype if desc.bias else "f32"]
        self._innermost = description.innermost
        order = self._stored_order(len(self.out_shape))
        self._stored_shape = tuple(self.out_shape[axis] for axis in order)
        self._from_stored = tuple(map(order.index, range(len(order))))
        self._out_strides = self.dense_strides(self.out_shape, self.out_dtype)

    def weights_view(self, weights: Array) -> Array:
        if weights.dtype != self._weights_dtype:
            weights = converted(weights, self._weights_dtype)
        return self.views.weights(weights)

    def bias_view(self, bias: Array | None) -> Array | None:
        if bias is None:
            return None
        if bias.dtype != self._bias_dtype:
            given = on_host(bias) if self._bias_dtype.kind == "i" else bias
            bias = converted(given, self._bias_dtype)
            if bias.dtype == np.int32 and (bias != given).any():
                raise InvalidArguments("an integer bias must fit s32; give it as floats instead")
        return self.views.bias(bias)

    def as_operand(self, name: str, value: Any) -> Array:
        return as_operand(name, value, self.engine)

    def operand_views(self, operands: Sequence[Array]) -> list[Array]:
        return [self.views.operand(a) for a in fitted(operands, self.binaries, self.out_shape)]

    def check_zero_points(self, values: Values) -> None:
        p = self.execution.problem
        for name, tensor in (("src_zero_point", p.src), ("dst_zero_point", p.dst)):
            if name in values:
                check_zero_point(name, values[name], tensor.dtype)

    def output(self, out: Any, src: Any = None) -> Array:
        """A new one is where `src` is."""
        if out is not None:
            array = as_output("out", out, self.engine)
            expect("out", array, self.out_shape, self.out_dtype)
            return array
        if self.needs_out:
            raise InvalidArguments("out is missing: a Sum post-op adds what it holds")
        if type(src) is DeviceArray:
            return cast(Array, empty_like(src, self.out_shape, self.out_dtype, self._out_strides))
        return aligned_empty(self._stored_shape, self.out_dtype).transpose(self._from_stored)

    def dense_strides(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[int, ...]:
        """Of an array that is stored in the same order as the result, with or without a batch."""
        return dense(shape, dtype.itemsize, self._stored_order(len(shape)))

    def _stored_order(self, ndim: int) -> list[int]:
        return sorted(range(ndim), key=lambda axis: axis - ndim == self._innermost)


def per_call_values(keywords: Mapping[str, Any]) -> dict[str, float]:
    """Checked, and without those that are None."""
    for name in keywords.keys() - PER_CALL.keys():
        hint = checks.suggestion(name, (*PER_CALL, "out", "operands"))
        raise InvalidArguments(f"a plan's call takes no keyword {checks.shown(name)}{hint}")
    values = {name: PER_CALL[name](value) for name, value in keywords.items()}
    return {name: value for name, value in values.items() if value is not None}


def placeholders(values: Values) -> dict[str, int]:
    """Attributes that make room for these values, so that one primitive serves them all."""
    return {name: int(name.endswith("scale")) for name in values}
