"""Pooling on arrays: from PyTorch's meanings to a problem."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal

from primdispatch.core.counting import ceil_div
from primdispatch.core.strides import Shape
from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.tags import spatial_letters
from primdispatch.errors import InvalidArguments
from primdispatch.ops.arguments import Arguments, Description, Function, check_size, stored_as
from primdispatch.ops.axes import data_axes, padding_pairs, spatial_rank
from primdispatch.ops.pooling.problem import Pooling
from primdispatch.ops.types import float_type, own_type
from primdispatch.ops.window import data_tensor, triple


def _adaptive(keywords: Mapping[str, Any], size: Shape) -> dict[str, Any]:
    unused = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
    for name, default in unused.items():
        if not isinstance(keywords[name], type(default)) or keywords[name] != default:
            raise InvalidArguments(f"output_size decides the windows, so leave out {name}")
    outputs = checks.per_axis("output_size", keywords["output_size"], len(size), least=1)
    longest = (min(n, ceil_div(n, count) + 1) for n, count in zip(size, outputs, strict=True))
    fixed = {"strides": (1, 1, 1), "dilation": (1, 1, 1), "pad_l": (0, 0, 0), "pad_r": (0, 0, 0)}
    return fixed | {"out_size": triple(outputs), "kernel": triple(longest), "is_adaptive": True}


def _sliding(keywords: Mapping[str, Any], size: Shape) -> dict[str, Any]:
    rank, stride = len(size), keywords["stride"]
    if keywords["kernel_size"] is None:
        raise InvalidArguments("give kernel_size, or output_size for adaptive windows")
    kernel = checks.per_axis("kernel_size", keywords["kernel_size"], rank, least=1)
    strides = kernel if stride is None else checks.per_axis("stride", stride, rank, least=1)
    dilation = checks.per_axis("dilation", keywords["dilation"], rank, least=1)
    checks.instance("ceil_mode", keywords["ceil_mode"], bool)
    axes = list(zip(size, kernel, strides, dilation, strict=True))
    padding = padding_pairs(keywords["padding"], axes)
    if min(map(min, padding)) < 0:
        raise InvalidArguments(f"padding cannot be negative in a pooling, got {padding}")
    outputs = []
    for (cells, taps, step, gap), (before, after) in zip(axes, padding, strict=True):
        room = cells + before + after - (taps - 1) * gap - 1
        count = room // step + 1
        if keywords["ceil_mode"]:  # a last, partial window counts if it starts before the end
            count = ceil_div(room, step) + 1
            if (count - 1) * step >= cells + before:
                count -= 1
        outputs.append(count)
    if min(outputs) < 1:
        raise InvalidArguments(f"a window of {kernel} does not fit {size} with padding {padding}")
    pad_l, pad_r = zip(*padding, strict=True)
    sizes = {"out_size": outputs, "kernel": kernel, "strides": strides, "dilation": dilation}
    pads = {"pad_l": triple(pad_l, 0), "pad_r": triple(pad_r, 0)}
    return {name: triple(values) for name, values in sizes.items()} | pads


def _describe(kind: Literal["max", "average"], given: Arguments) -> Description:
    src, keywords = given.forms["src"], given.keywords
    per_axis = [keywords[name] for name in ("kernel_size", "output_size")]
    rank = spatial_rank(src.shape, keywords["layout"], per_axis)
    axes = data_axes(keywords["layout"], rank, "src", src.shape, f"windows of {rank} axes")
    logical = "nc" + spatial_letters(rank)
    dims = axes.pick(src.shape, logical)
    if 0 in dims[1:]:
        raise InvalidArguments(f"src has shape {src.shape}; only its batch may be empty")
    window = (_sliding if keywords["output_size"] is None else _adaptive)(keywords, dims[2:])
    out_dims = (*dims[:2], *window["out_size"][3 - rank :])
    shape = axes.arranged(out_dims, logical)
    check_size(shape, f"src {src.shape} with that window")
    counts_padding = keywords.get("count_include_pad", False)
    checks.instance("count_include_pad", counts_padding, bool)

    dtype = own_type(src.dtype)
    keeps_type = kind == "max" and not given.attr.post_ops and dtype != "u64"
    result = given.result_type(dtype if keeps_type else float_type(src.dtype))
    tag, is_regular = axes.stored(src, dtype)
    attr = given.attr_for(result, shape, lambda operand: axes.pick(operand, logical))
    p = Pooling(
        kind=kind,
        src=data_tensor(MemoryDesc(dims, dtype, tag), is_regular),
        dst=data_tensor(MemoryDesc(out_dims, result, tag)),
        one_call=given.one_call,
        rank=rank,
        batch=dims[0],
        channels=dims[1],
        in_size=triple(dims[2:]),
        counts_padding=counts_padding and any((*window["pad_l"], *window["pad_r"])),
        **window,
    ).with_epilogue(attr, out_dims)
    innermost = axes.innermost(tag)
    results = {"dst": stored_as(shape, NUMPY_DTYPES[result], innermost)}
    return Description(p, attr, results, lambda _, view: axes.view(view), innermost)


MAX_POOL = Function("max_pool", {"src": "src"}, functools.partial(_describe, "max"))
AVG_POOL = Function("avg_pool", {"src": "src"}, functools.partial(_describe, "average"))
