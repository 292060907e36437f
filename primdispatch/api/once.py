"""Running an operation once, and remembering how for the next call like it."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from primdispatch.api.call import Call, per_call_values, placeholders
from primdispatch.api.describe import Form, Options, Request
from primdispatch.api.operands import NO_OPERANDS, binaries, operand_arrays
from primdispatch.api.placement import ANYWHERE, as_operand, as_source, following, returned
from primdispatch.api.types import Magnitudes, are_wide_integers, largest, magnitudes
from primdispatch.core.types import F32_EXACT
from primdispatch.desc.dtypes import Array
from primdispatch.desc.post_ops import Binary, Eltwise, Sum, as_post_ops
from primdispatch.desc.quantisation import PER_CALL
from primdispatch.dispatch import verbose
from primdispatch.dispatch.constants import AS_PLANNED
from primdispatch.gpu.arrays import on_host
from primdispatch.host.cpu import core_budget
from primdispatch.host.lru import ByteLru

_CALL_BYTES = 32 << 10  # beside the primitive that it keeps alive
_IMMUTABLE = frozenset((type(None), bool, int, float, str, Eltwise, Sum, Binary))

# Checking and describing the arguments takes longer than a small convolution.
recent_calls: ByteLru[Call] = ByteLru(12 << 20)


def run_once(
    names: tuple[str, str],
    src: Any,
    weights: Any,
    bias: Any,
    options: Options,
    operands: Any,
    out: Any,
) -> Any:
    """`names` are the caller's for the source and the weights."""
    source = as_source(names[0], src, ANYWHERE)
    options = following(names[0], source, options)
    attr, arrays, values = options.attr, [], AS_PLANNED
    read = functools.partial(as_operand, engine=attr.get("engine"))
    kernel, offsets = read(names[1], weights), None if bias is None else read("bias", bias)
    if "post_ops" in attr or operands is not NO_OPERANDS:
        arrays = operand_arrays(operands, binaries(as_post_ops(attr.get("post_ops"))), read)
    if not PER_CALL.keys().isdisjoint(attr):
        values = per_call_values({name: attr[name] for name in PER_CALL if name in attr})
        options = options._replace(attr={**attr, **placeholders(values)})
    call = call_for(source, kernel, offsets, options, arrays)
    if values:
        call.check_zero_points(values)
    views = call.operand_views(arrays) if arrays else arrays
    kernel, offsets = call.weights_view(kernel), call.bias_view(offsets)
    result = call.output(out, source)
    target, as_described = call.views.dst(result), out is None and call.is_dense
    call.run_unpacked(call.views.src(source), kernel, offsets, target, views, values, as_described)
    if not as_described:
        call.views.write_back(target, result)
    return result if out is None and source is src else returned(result, src, out)


def call_for(
    src: Array, weights: Array, bias: Array | None, options: Options, operands: list[Array]
) -> Call:
    forms = (
        (src.shape, src.dtype, src.strides),
        (weights.shape, weights.dtype, weights.strides),
        None if bias is None else (bias.shape, bias.dtype),
        tuple((operand.shape, operand.dtype) for operand in operands),
    )
    sizes = _magnitudes(src, weights, bias) if src.dtype.kind != "f" else None
    key = (
        forms,
        sizes,
        options.operation,
        _frozen((*options.keywords.values(), *options.attr.values())),
        tuple(options.attr),
        options.attr.get("threads") is None and core_budget(),
        verbose.level(),
    )
    call = recent_calls.get(key)
    if call is None:
        offsets = None if bias is None else Form.of(bias)
        described = tuple(map(Form.of, operands))
        call = Call(Request(Form.of(src), Form.of(weights), offsets, options, described, sizes))
        recent_calls.put(key, call, call.primitive.nbytes + _CALL_BYTES)
    return call


def _magnitudes(src: Array, weights: Array, bias: Array | None) -> Magnitudes | None:
    """The source is read only where its type alone would call for more than f32."""
    if not are_wide_integers(src.dtype, weights.dtype):
        return None
    by_type = magnitudes(src.dtype, on_host(weights), on_host(bias))
    if by_type is None or by_type.largest_sum(weights.size) <= F32_EXACT:
        return by_type
    return by_type._replace(src=largest(src))


def _frozen(value: Any) -> Hashable:
    """Types count as well as values, since 1.0 and True are invalid where 1 is not."""
    if isinstance(value, tuple | list):
        kinds = tuple(map(type, value))
        if _IMMUTABLE.issuperset(kinds):
            return kinds, tuple(value)
        return kinds, tuple(v if type(v) in _IMMUTABLE else _frozen(v) for v in value)
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, np.generic | np.dtype | type):
        return value
    # Arrays and tensors go by their values. Anything else equals nothing, and is refused later.
    return _frozen([value.tolist()]) if hasattr(value, "tolist") else object()
