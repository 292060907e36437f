"""The one step between descriptors and implementations."""

import math
from typing import Any, cast

import attrs

from primdispatch.core.problem import Kind, Layout, Problem, Tensor, Triple, Usage
from primdispatch.core.steps import Result, given, lower
from primdispatch.core.types import S64
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import FORWARD, DeconvDesc, WindowDesc
from primdispatch.desc.matmul import MatmulDesc, batch_order
from primdispatch.desc.memory import MemoryDesc, format_of
from primdispatch.desc.operation import Desc, data_of, is_reversed, prop_kind_of
from primdispatch.desc.quantisation import PER_CALL, check_zero_point
from primdispatch.desc.tags import data_tag, parse_tag
from primdispatch.errors import InvalidArguments

_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)


def normalise(desc: Desc, attr: Attr, usage: Usage) -> Problem:
    prop_kind, is_matmul = prop_kind_of(desc), isinstance(desc, MatmulDesc)
    src, dst = data_of(desc)
    has_terms = not is_matmul or src.dims[-1] > 0
    points = attr.weights_zero_point or ()
    p = Problem(
        **(_matmul(desc, usage) if isinstance(desc, MatmulDesc) else _window(desc, usage)),
        weights=desc.weights,
        weights_zero_points=points if any(points) and has_terms else (),
        has_src_zero_point=attr.src_zero_point is not None and has_terms,
        has_bias=False,
        steps=(),
        step_parameters=(),
        prop_kind=prop_kind,
        fpmath=attr.fpmath,
        one_call=usage.one_call,
        packs_each_call=usage.one_call or format_of(desc.weights) is not None,
    )
    result = Result(dst, -1 if is_matmul else 1, p.is_integer, p.arithmetic is S64, p.step_dtype)
    _check_attr(attr, p, dst.dims[result.channel_axis])
    has_bias, lowered = lower(attr, desc.bias if prop_kind in FORWARD else None, result)
    return attrs.evolve(
        p,
        has_bias=has_bias,
        steps=tuple(step for step, _ in lowered),
        step_parameters=tuple(parameters for _, parameters in lowered),
    )


def _check_attr(attr: Attr, p: Problem, channels: int) -> None:
    name, result = ("weights", p.weights) if p.reads_only else ("dst", p.dst)
    if attr.dst_dtype not in (None, result.dtype):
        raise InvalidArguments(
            f"dst_dtype is {attr.dst_dtype}, but the descriptor's {name} is {result.dtype}"
        )
    if result.dtype == "u64":
        raise InvalidArguments("a result cannot be u64, since sums are signed; choose s64")
    if p.reads_only:
        fused = given(attr, *PER_CALL, "weights_scale", "weights_zero_point")
        if name := next(fused, "post_ops" * bool(attr.post_ops)):
            raise InvalidArguments(f"{name} cannot go with backward_weights")
    if not p.is_integer and (name := next(given(attr, "src_zero_point", "weights_zero_point"), "")):
        raise InvalidArguments(
            f"{name} needs 8-bit src and weights, got {p.src.dtype} and {p.weights.dtype}"
        )
    for name in given(attr, "weights_scale", "weights_zero_point"):
        if (count := len(getattr(attr, name))) not in (1, channels):
            raise InvalidArguments(
                f"{name} has {count} values: give one, or one per output channel ({channels})"
            )
    check_zero_point("src_zero_point", attr.src_zero_point or 0, p.src.dtype)
    check_zero_point("dst_zero_point", attr.dst_zero_point or 0, p.dst.dtype)
    for point in set(attr.weights_zero_point or ()):
        check_zero_point("weights_zero_point", point, p.weights.dtype)


def _window(desc: WindowDesc, usage: Usage) -> dict[str, Any]:
    def triple(values: tuple[int, ...], filler: int) -> Triple:
        return cast(Triple, (filler,) * (3 - desc.rank) + values)

    src, dst = data_of(cast(Desc, desc))
    transposed = isinstance(desc, DeconvDesc) != is_reversed(cast(Desc, desc))
    kind: Kind = "deconvolution" if transposed else "convolution"
    return {
        "kind": "weights_gradient" if desc.prop_kind == "backward_weights" else kind,
        "rank": desc.rank,
        "batch": src.dims[0],
        "groups": desc.groups,
        "ic": src.dims[1] // desc.groups,
        "oc": dst.dims[1] // desc.groups,
        "in_size": triple(src.dims[2:], 1),
        "out_size": triple(dst.dims[2:], 1),
        "kernel": triple(desc.kernel, 1),
        "strides": triple(desc.strides, 1),
        "dilation": triple(tuple(dilate + 1 for dilate in desc.dilates), 1),
        "pad_l": triple(desc.padding_l, 0),
        "pad_r": triple(tuple(pad if transposed else max(0, pad) for pad in desc.padding_r), 0),
        "padding_mode": desc.padding_mode,
        "src": _tensor(src, regular=not usage.irregular_src),
        "dst": _tensor(dst, regular=not usage.irregular_dst),
        "algorithm": desc.algorithm,
    }


def _tensor(desc: MemoryDesc, regular: bool) -> Tensor:
    ndim = len(desc.dims)
    layouts = {
        parse_tag("axb", ndim): Layout.CHANNELS_LAST,
        parse_tag("abx", ndim): Layout.CHANNELS_FIRST,
    }
    stored = format_of(desc)
    layout = layouts.get(stored) if stored else Layout.CHANNELS_LAST
    if layout is None:
        return Tensor(desc.dtype, desc.tag, None, frozenset())
    both = desc.dims[1] == 1 or math.prod(desc.dims[2:]) == 1
    dense_as = frozenset((Layout if both else [layout]) if regular else ())
    return Tensor(desc.dtype, data_tag(ndim - 2, layout is Layout.CHANNELS_LAST), layout, dense_as)


def _matmul(desc: MatmulDesc, usage: Usage) -> dict[str, Any]:
    """Batch axes that share their weights only add rows. A sum of no terms gets one, of zeros."""
    dims, (own, shared) = desc.dst.dims, batch_order(desc.weights.dims)
    ndim = len(dims)
    order = [axis for axis in (*own, *shared, ndim - 2, ndim - 1) if dims[axis] != 1]

    size = (1, max(1, math.prod(dims[axis] for axis in shared)), max(1, dims[-2]))

    def tensor(matrices: MemoryDesc, regular: bool) -> Tensor:
        layout = format_of(matrices)
        stored = layout.order if layout else range(ndim)
        rows = [axis for axis in stored if axis in order and axis < ndim - 1]
        regular &= rows == [axis for axis in order if axis < ndim - 1]
        regular &= matrices.dims[:-1] == dims[:-1] and matrices.dims[-1] > 0
        is_transposed = regular and size[1] == 1 and tuple(stored[-2:]) == (ndim - 1, ndim - 2)
        is_transposed &= min(matrices.dims[-2:]) > 1
        regular &= matrices.dims[-1] == 1 or stored[-1] == ndim - 1
        tag = matrices.tag if layout else "abcdef"[:ndim]
        last, first = Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST
        if is_transposed and matrices is desc.src:
            return Tensor(matrices.dtype, tag, first, frozenset([first]))
        return Tensor(matrices.dtype, tag, last, frozenset([last] * regular))

    return {
        "kind": "matmul",
        "rank": 2,
        "batch": math.prod(dims[axis] for axis in own) * all(dims),
        "groups": 1,
        "ic": max(1, desc.src.dims[-1]),
        "oc": max(1, dims[-1]),
        "in_size": size,
        "out_size": size,
        **dict.fromkeys(("kernel", "strides", "dilation"), _ONES),
        **dict.fromkeys(("pad_l", "pad_r"), _ZEROS),
        "padding_mode": "zeros",
        "src": tensor(desc.src, not usage.irregular_src),
        "dst": tensor(desc.dst, not usage.irregular_dst),
        "algorithm": "auto",
    }
