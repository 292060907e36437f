"""Convolution, its transpose and its gradients: from PyTorch's meanings to descriptors."""

import math
from collections.abc import Mapping
from typing import Any

from primdispatch.api.axes import WindowViews, data_axes, stored_tag, weights_axes
from primdispatch.api.describe import (
    Description,
    Form,
    Request,
    attr_of,
    check_size,
    types_for,
    with_operands_described,
)
from primdispatch.api.types import Types, exact_type, factor_type, float_type
from primdispatch.arrays.buffers import Shape
from primdispatch.core.counting import ceil_div
from primdispatch.core.problem import Usage
from primdispatch.core.types import F64_EXACT
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc, DeconvDesc, output_size, transposed_size
from primdispatch.desc.dtypes import NUMPY_DTYPES
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.tags import spatial_letters
from primdispatch.errors import InvalidArguments


class _Geometry:
    """The checked sizes of a forward operation."""

    def __init__(
        self, src: Shape, weights: Shape, keywords: Mapping[str, Any], transposed: bool = False
    ) -> None:
        # A gradient is given the shape in place of one tensor.
        self._names = [
            name + "_shape" * (f"{name}_shape" in keywords) for name in ("src", "weights")
        ]
        if not 3 <= len(weights) <= 5:
            raise InvalidArguments(
                f"{self._names[1]} must have 2 channel axes and 1 to 3 spatial axes, got {weights}"
            )
        self._keywords, self._transposed = keywords, transposed
        self.rank = rank = len(weights) - 2
        self.logical = "nc" + spatial_letters(rank)
        self.data = data_axes(keywords["layout"], rank, self._names[0], src, weights)
        self.weights = weights_axes(keywords["weights_layout"], rank, transposed)
        self.groups = checks.integer("groups", keywords["groups"], least=1)
        self.src_dims = self.data.pick(src, self.logical)
        oc, ic, *kernel = self._group_sizes(src, weights)
        self.weights_dims = (self.groups,) * (self.groups > 1) + (oc, ic, *kernel)

        self.strides = checks.per_axis("stride", keywords["stride"], rank, least=1)
        self.dilation = checks.per_axis("dilation", keywords["dilation"], rank, least=1)
        axes = list(zip(self.src_dims[2:], kernel, self.strides, self.dilation, strict=True))
        self.padding = self._padding(axes)
        size_of = transposed_size if transposed else output_size
        size = [size_of(*axis, sum(pad)) for axis, pad in zip(axes, self.padding, strict=True)]
        if min(size) < 1:
            raise InvalidArguments(f"padding {self.padding} crops the whole result of src {src}")
        self.dst_dims = (self.src_dims[0], oc * self.groups, *size)
        self.dst_shape = self.data.arranged(self.dst_dims, self.logical)
        check_size(self.dst_shape, f"src {src} with padding {self.padding}")

    def desc(
        self, types: Types, tags: tuple[str, str], has_bias: bool, prop_kind: str
    ) -> ConvDesc | DeconvDesc:
        return (DeconvDesc if self._transposed else ConvDesc)(
            MemoryDesc(self.src_dims, types.src, tags[0]),
            MemoryDesc(self.weights_dims, types.weights),
            MemoryDesc(self.dst_dims, types.dst, tags[1]),
            MemoryDesc(self.dst_dims[1:2], types.bias, "x") if has_bias else None,
            self.strides,
            [step - 1 for step in self.dilation],
            [before for before, _ in self.padding],
            [after for _, after in self.padding],
            prop_kind,
            self._keywords["algorithm"],
            self._keywords.get("padding_mode", "zeros"),
        )

    def check_gradient(self, diff_dst: Form) -> None:
        if diff_dst.shape != self.dst_shape:
            raise InvalidArguments(
                f"diff_dst has shape {diff_dst.shape}, but this convolution gives {self.dst_shape}"
            )

    def _group_sizes(self, src: Shape, weights: Shape) -> Shape:
        """(oc, ic, *kernel) of one group."""
        oc, ic, *kernel = self.weights.pick(weights, "oi" + spatial_letters(self.rank))
        groups, by_inputs = self.groups, self.weights.letters.startswith("io")
        if 0 in weights:
            raise InvalidArguments(f"weights are empty: shape {weights}")
        if (ic if by_inputs else oc) % groups:
            counted = f"{ic} inputs" if by_inputs else f"{oc} outputs"
            raise InvalidArguments(f"groups={groups} does not divide the {counted} of weights")
        oc, ic = (oc, ic // groups) if by_inputs else (oc // groups, ic)
        if self.src_dims[1] != ic * groups:
            raise InvalidArguments(
                f"{self._names[0]} {src} has {self.src_dims[1]} channels as {self.data.letters}, "
                f"but {self._names[1]} {weights} as {self.weights.letters} take {ic * groups} "
                f"with groups={groups}"
            )
        return oc, ic, *kernel

    def _padding(self, axes: list[tuple[int, int, int, int]]) -> list[tuple[int, int]]:
        """(before, after) for each axis of (size, taps, stride, dilation)."""
        padding = self._keywords["padding"]
        if not isinstance(padding, str):
            pairs = list(map(_pair, checks.one_per_axis("padding", padding, self.rank)))
        elif checks.choice("padding", padding, ("same", "valid")) == "valid":
            pairs = [(0, 0)] * self.rank
        else:
            pairs = [self._same(*axis) for axis in axes]
        if not self._transposed:
            return pairs
        extra = checks.per_axis("output_padding", self._keywords["output_padding"], self.rank, 0)
        if any(n >= max(axis[2:]) for n, axis in zip(extra, axes, strict=True)):
            raise InvalidArguments(
                f"output_padding {extra} must be smaller than either stride {self.strides} or "
                f"dilation {self.dilation}"
            )
        return [(before, after - n) for (before, after), n in zip(pairs, extra, strict=True)]

    def _same(self, size: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
        span = (taps - 1) * dilation + 1
        if self._transposed:
            total = span - stride
        else:
            total = max(0, (ceil_div(size, stride) - 1) * stride + span - size)
        return max(0, total // 2), total - max(0, total // 2)


def _pair(entry: Any) -> tuple[int, int]:
    sides = checks.integers("padding", entry if checks.is_sequence(entry) else (entry, entry))
    if len(sides) != 2:
        raise InvalidArguments(
            f"each entry of padding is an integer or (before, after), got {checks.shown(entry)}"
        )
    return sides[0], sides[1]


def _stored(g: _Geometry, array: Form, dtype: str) -> tuple[str, bool]:
    """The array's tag, and whether it must be copied all the same."""
    tag, dense = stored_tag(array, g.data, g.rank)
    return tag, not dense or array.dtype != NUMPY_DTYPES[dtype]


def _description(
    request: Request, attr: Attr, g: _Geometry, types: Types, prop_kind: str, out_shape: Shape
) -> Description:
    """The result is stored in the same order as the request's source."""
    tag, irregular = _stored(g, request.src, types.src)
    tensors = (
        types._replace(src=types.dst, dst=types.src) if prop_kind == "backward_data" else types
    )
    return Description(
        g.desc(tensors, (tag, tag), request.bias is not None, prop_kind),
        with_operands_described(
            attr, request, types, out_shape, lambda shape: g.data.pick(shape, g.logical)
        ),
        Usage(request.operands is not None, irregular),
        WindowViews(g.data, g.weights, g.groups),
        out_shape,
        attr.post_ops,
        g.data.letters.index(tag[-1]) - len(out_shape),
    )


def describe_forward(request: Request) -> Description:
    attr, (operation, keywords, _) = attr_of(request), request.options
    g = _Geometry(request.src.shape, request.weights.shape, keywords, operation == "conv_transpose")
    if request.bias is not None and request.bias.shape != g.dst_dims[1:2]:
        raise InvalidArguments(f"bias has shape {request.bias.shape}, expected {g.dst_dims[1:2]}")
    types = types_for(request, attr, math.prod(request.weights.shape) // g.dst_dims[1])
    return _description(request, attr, g, types, "forward_inference", g.dst_shape)


def describe_backward_data(request: Request) -> Description:
    """The request's source is diff_dst."""
    attr, keywords = attr_of(request), request.options.keywords
    src_shape = checks.integers("src_shape", keywords["src_shape"], least=0)
    g = _Geometry(src_shape, request.weights.shape, keywords)
    g.check_gradient(request.src)
    types = types_for(request, attr, math.prod(request.weights.shape) // g.src_dims[1])
    return _description(request, attr, g, types, "backward_data", src_shape)


def describe_backward_weights(request: Request) -> Description:
    """The request has diff_dst in place of the weights."""
    attr, keywords = attr_of(request), request.options.keywords
    weights_shape = checks.integers("weights_shape", keywords["weights_shape"], least=0)
    g = _Geometry(request.src.shape, weights_shape, keywords)
    g.check_gradient(request.weights)
    dtype = float_type(request.src.dtype)
    result = attr.dst_dtype or dtype
    if request.magnitudes:
        largest_sum = request.magnitudes.largest_sum(math.prod(g.dst_dims) // g.dst_dims[1])
        dtype = exact_type(request.src.dtype, min(largest_sum, F64_EXACT))
    factors = factor_type(request.weights.dtype, dtype, attr.fpmath)
    src_tag, irregular_src = _stored(g, request.src, dtype)
    dst_tag, irregular_dst = _stored(g, request.weights, factors)
    return Description(
        g.desc(Types(dtype, result, result, factors), (src_tag, dst_tag), True, "backward_weights"),
        attr,
        Usage(True, irregular_src, irregular_dst),
        WindowViews(g.data, g.weights, g.groups),
        weights_shape,
        (),
    )
