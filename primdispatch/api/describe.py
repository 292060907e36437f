"""What the array functions share on their way from arrays and keywords to descriptors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from primdispatch.api.types import Magnitudes, Types, types_of
from primdispatch.arrays.buffers import Shape
from primdispatch.core.problem import Usage
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr, attr_from_keywords
from primdispatch.desc.dtypes import Array, type_name
from primdispatch.desc.memory import MAX_ELEMENTS
from primdispatch.desc.operation import Desc
from primdispatch.desc.post_ops import Binary, PostOp, broadcast_shape
from primdispatch.errors import InvalidArguments

_CALL_KEYWORDS = ("operands", "out")


class Options(NamedTuple):
    """The keywords of an array function, unchecked."""

    operation: str  # the name of the one-call function
    keywords: Mapping[str, Any]
    attr: Mapping[str, Any]


class Form(NamedTuple):
    """All that is read of an array before it is run on."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> "Form":
        return cls(array.shape, array.dtype, array.strides)


class Request(NamedTuple):
    src: Form
    weights: Form
    bias: Form | None
    options: Options
    operands: tuple[Form, ...] | None  # those of a single call; None for a plan
    magnitudes: Magnitudes | None = None
    wide_operands: bool = False  # a plan expects those of unknown type as f32, not as its result


class Views(Protocol):
    """A caller's arrays as an execution takes them. Data is indexed (n, d, h, w, c)."""

    def src(self, array: Array) -> Array: ...
    def dst(self, array: Array) -> Array: ...
    def weights(self, array: Array) -> Array: ...
    def bias(self, array: Array) -> Array: ...
    def operand(self, array: Array) -> Array: ...

    def write_back(self, view: Array, result: Array) -> None:
        """After the run, in case `dst` had to copy."""


@attrs.frozen
class Description:
    desc: Desc
    attr: Attr
    usage: Usage
    views: Views
    out_shape: Shape
    post_ops: tuple[PostOp, ...]  # with shapes in the caller's order
    innermost: int = -1  # the result's axis, counted from the end, that is stored innermost


def attr_of(request: Request) -> Attr:
    options = request.options
    for name in _CALL_KEYWORDS:
        if name in options.attr and request.operands is None:
            raise InvalidArguments(f"{name} belongs to each call of a plan: plan(src, {name}=...)")
    others = [name for name in _CALL_KEYWORDS if name not in options.attr]
    return attr_from_keywords(options.attr, (*options.keywords, *others))


def types_for(request: Request, attr: Attr, terms: int) -> Types:
    """The types to compute in, for sums of that many terms."""
    bias = None if request.bias is None else request.bias.dtype
    largest_sum = request.magnitudes.largest_sum(terms) if request.magnitudes else None
    return types_of(request.src.dtype, request.weights.dtype, bias, attr, largest_sum)


def check_size(result: Shape, cause: str) -> None:
    if math.prod(result) > MAX_ELEMENTS or max(result, default=0) > checks.MAX_INTEGER:
        raise InvalidArguments(f"{cause} gives a result too large to hold: {result}")


def with_operands_described(
    attr: Attr,
    request: Request,
    types: Types,
    out_shape: Shape,
    to_logical: Callable[[Shape], Sequence[int] | None],
) -> Attr:
    """Each `Binary` with its shape in the descriptor's order, and with the type that is expected.

    In a single call an operand tells both, which spares broadcasting and converting it.
    """
    operands, post_ops = enumerate(request.operands or ()), []
    for op in attr.post_ops:
        if isinstance(op, Binary):
            name, shape = f"post_ops: Binary({op.op!r})", op.shape
            index, operand = next(operands, (0, None))
            dtype = None if request.wide_operands or types.dst in ("s32", "s64") else types.dst
            if operand is not None:
                dtype = type_name(operand.dtype) if operand.dtype.isnative else None
                if shape is None:
                    name, shape = f"operands[{index}]", operand.shape
            logical = None if shape is None else to_logical(broadcast_shape(name, shape, out_shape))
            op = attrs.evolve(op, shape=logical, dtype=op.dtype or dtype)
        post_ops.append(op)
    return attrs.evolve(attr, post_ops=post_ops)
