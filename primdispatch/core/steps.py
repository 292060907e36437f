"""From post-ops, scales and zero points to the steps that follow the sums.

oneDNN's formula is a list of steps too: scale by the source's and the weights' scales, add a float
bias, run the post-ops, divide by the destination's scale and add its zero point.
"""

import math
from collections.abc import Iterator

import attrs

from primdispatch.core.post_ops import Source, Step
from primdispatch.core.types import itemsize
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import FLOATS
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.post_ops import Eltwise, PostOp, Sum, broadcast_shape
from primdispatch.errors import InvalidArguments

Lowered = tuple[Step, tuple[float, float]]  # a step's kind, and its run-time (alpha, beta)


@attrs.frozen
class Result:
    """What the steps work on."""

    desc: MemoryDesc
    channel_axis: int
    is_integer: bool  # the sums are those of bytes
    is_s64: bool  # the sums
    step_dtype: str

    def source_of(self, name: str, shape: tuple[int, ...] | None) -> Source:
        if shape is None:
            return "full"
        sizes = list(broadcast_shape(name, shape, self.desc.dims))
        channels = sizes.pop(self.channel_axis)
        return "full" if math.prod(sizes) != 1 else "scalar" if channels == 1 else "channel"

    def operand_step(self, function: str, source: Source, dtype: str | None) -> Step:
        """An operand of unknown type, or wider than the steps' own, is converted to that."""
        stored = self.step_dtype if dtype is None or itemsize(dtype) == 8 else dtype
        return Step(function, source, dtype=stored if source == "full" else None)


def lower(attr: Attr, bias: MemoryDesc | None, result: Result) -> tuple[bool, list[Lowered]]:
    """Whether a bias joins the sums, and the steps after that."""
    before = [_constant("mul", "scalar", "src_scale")] * (attr.src_scale is not None)
    if attr.weights_scale:
        source: Source = "channel" if len(attr.weights_scale) > 1 else "scalar"
        before.append(_constant("mul", source, "weights_scale"))
    has_bias = False
    if bias is not None:
        source = "channel" if len(bias.dims) == 1 else result.source_of("bias", bias.dims)
        is_exact = result.is_integer and bias.dtype == "s32"
        if is_exact and source == "full":
            raise InvalidArguments(f"an integer bias has one value per column, got {bias.dims}")
        has_bias = is_exact or not (result.is_integer or before or source == "full")
        if result.is_s64 and bias.dtype in FLOATS:
            has_bias = False
        if not has_bias:
            step = result.operand_step("add", source, bias.dtype)
            before.append((attrs.evolve(step, constant="bias"), (1.0, 0.0)))

    steps = [*before, *(_post_op(op, result) for op in attr.post_ops)]
    steps += [_constant("div", "scalar", "dst_scale")] * (attr.dst_scale is not None)
    if attr.dst_zero_point is not None:
        if result.is_integer and not steps:  # it joins the bias, and so the sums stay exact
            return True, []
        steps.append(_constant("add", "scalar", "dst_zero_point"))
    return has_bias, steps


def _constant(function: str, source: Source, name: str) -> Lowered:
    return Step(function, source, constant=name), (1.0, 0.0)


def _post_op(op: PostOp, result: Result) -> Lowered:
    if isinstance(op, Eltwise):
        name = "leaky_relu" if op.name == "relu" and op.alpha else op.name
        return Step(name), (op.alpha, op.beta)
    if isinstance(op, Sum):
        step = Step("add", "dst", dtype=result.desc.dtype)
    else:
        source = result.source_of(f"post_ops: Binary({op.op!r})", op.shape)
        step = result.operand_step(op.op, source, op.dtype)
    parameters = (op.scale, float(op.zero_point))
    return attrs.evolve(step, rescaled=parameters != (1, 0)), parameters


def given(attr: Attr, *names: str) -> Iterator[str]:
    """Those of these fields that are set."""
    return (name for name in names if getattr(attr, name) is not None)
