"""The one-call functions."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from primdispatch.api.call import Call
from primdispatch.api.describe import Options, Source, describe
from primdispatch.api.inputs import as_array
from primdispatch.api.operands import NO_OPERANDS, binaries, operand_arrays
from primdispatch.api.plan import as_operand, returned
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.post_ops import Binary, Eltwise, Sum, as_post_ops
from primdispatch.dispatch import verbose
from primdispatch.host.cpu import core_budget
from primdispatch.host.lru import ByteLru

_CALL_BYTES = 256 << 10  # with the primitive and the kernel that it keeps alive
_IMMUTABLE = frozenset((type(None), bool, int, float, str, Eltwise, Sum, Binary))

# Checking and describing the arguments takes longer than a small convolution.
recent_calls: ByteLru[Call] = ByteLru(12 << 20)


def _frozen(value: Any) -> Hashable:
    """Types count as well as values, since 1.0 and True are invalid where 1 is not."""
    if isinstance(value, np.ndarray):
        return value.dtype, _frozen([value.tolist()])
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if not isinstance(value, tuple | list):
        # Scalars and types of NumPy. Anything else equals nothing, and is refused later.
        return value if isinstance(value, np.generic | np.dtype | type) else object()
    kinds = tuple(map(type, value))
    if _IMMUTABLE.issuperset(kinds):
        return kinds, tuple(value)
    return kinds, tuple(v if type(v) in _IMMUTABLE else _frozen(v) for v in value)


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    operands: Any = NO_OPERANDS,
    out: Any = None,
    **attr: Any,
) -> Any:
    """Cross-correlate `src` with `weights` over 1 to 3 spatial axes, with PyTorch's meanings.

    `src` is channels-first unless `layout` says otherwise, and may lack the batch axis.
    `**attr` are the fields of `Attr`. The weights are packed on each call: to run a layer
    many times, use `plan_conv`.

    >>> conv(np.array([[1, 2, 3, 4]], "float32"), [[[1, 10]]], [-30], post_ops=["relu"]).tolist()
    [[0.0, 2.0, 13.0]]
    """
    source, kernel = as_array("src", src), as_operand("weights", weights)
    offsets = None if bias is None else as_operand("bias", bias)
    arrays = []
    if "post_ops" in attr or operands is not NO_OPERANDS:
        arrays = operand_arrays(operands, binaries(as_post_ops(attr.get("post_ops"))), as_operand)
    options = Options(
        stride, padding, padding_mode, dilation, groups, layout, weights_layout, algorithm, attr
    )
    call = _call_for(source, kernel, offsets, options, arrays)
    views = call.operand_views(arrays) if arrays else arrays
    result = call.output(out)

    dtype = NUMPY_DTYPES[call.execution.problem.weights.dtype]
    if kernel.dtype != dtype or (offsets is not None and offsets.dtype != dtype):
        with np.errstate(all="ignore"):
            kernel = kernel.astype(dtype, copy=False)
            offsets = None if offsets is None else offsets.astype(dtype)
    view = call.data.view
    as_described = out is None and call.src_is_dense
    call.run_unpacked(
        view(source), call.weights_view(kernel), offsets, view(result), views, as_described
    )
    return returned(result, src, out)


def _call_for(
    src: Array, weights: Array, bias: Array | None, options: Options, operands: list[Array]
) -> Call:
    source = Source(src.shape, src.dtype, src.strides)
    key = (
        source,
        weights.shape,
        weights.dtype,
        None if bias is None else bias.shape,
        tuple(operand.shape for operand in operands),
        _frozen((*options[:-1], *options.attr.values())),
        tuple(options.attr),
        options.attr.get("threads") is None and core_budget(),
        verbose.level(),
    )
    call = recent_calls.get(key)
    if call is None:
        call = Call(source, describe(source, weights, bias, options, operands))
        recent_calls.put(key, call, _CALL_BYTES)
    return call
