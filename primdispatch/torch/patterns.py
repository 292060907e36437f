"""Finding a convolution, with all around it that one plan can do."""

import math
import operator
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.fx import Node

from primdispatch import Binary, Eltwise
from primdispatch.desc.post_ops import MAX_POST_OPS
from primdispatch.torch.layer import Geometry
from primdispatch.torch.nodes import (
    arguments,
    is_idle_dropout,
    is_literal,
    operation,
    same_shape,
    traced,
)

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")
_PADDINGS = {
    "constant_pad_nd": "constant",
    **{f"reflection_pad{rank}d": "reflect" for rank in "123"},
    **{f"replication_pad{rank}d": "replicate" for rank in "123"},
}


def _clip(low: float | None, high: float | None) -> Eltwise | None:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return Eltwise("clip", low, high) if low <= high else None


_ACTIVATIONS: dict[str, Callable[[dict[str, Any]], Eltwise | None]] = {
    "relu": lambda a: Eltwise("relu"),
    "relu6": lambda a: Eltwise("relu6"),
    "tanh": lambda a: Eltwise("tanh"),
    "sigmoid": lambda a: Eltwise("sigmoid"),
    "silu": lambda a: Eltwise("silu"),
    "hardswish": lambda a: Eltwise("hardswish"),
    "hardsigmoid": lambda a: Eltwise("hardsigmoid"),
    "leaky_relu": lambda a: Eltwise("leaky_relu", a["negative_slope"]),
    "gelu": lambda a: Eltwise("gelu_tanh" if a["approximate"] == "tanh" else "gelu"),
    "elu": lambda a: Eltwise("elu", a["alpha"]) if a["scale"] == a["input_scale"] == 1 else None,
    "hardtanh": lambda a: _clip(a["min_val"], a["max_val"]),
    "clamp": lambda a: _clip(a["min"], a["max"]),
    "clip": lambda a: _clip(a["min"], a["max"]),
    "clamp_min": lambda a: _clip(a["min"], None),
    "clamp_max": lambda a: _clip(None, a["max"]),
}


@attrs.define(eq=False)
class Match:
    """`nodes` are a chain: each one's result is read by the next alone."""

    conv: Node
    nodes: list[Node]
    src: Node
    geometry: Geometry
    weights: list[Node | None]  # kernel and bias; then a batch norm's gain, offset, mean, variance
    epsilon: float = 0.0
    post_ops: list[Eltwise | Binary] = attrs.Factory(list)
    operands: list[Node] = attrs.Factory(list)

    @property
    def channel_axis(self) -> int:
        return int(traced(self.conv).ndim - len(self.geometry.stride) - 1)


def refusal(conv: Node, is_weight: Callable[[Node], bool]) -> str | None:
    """Why a convolution must stay in PyTorch."""
    given = arguments(conv)
    src, weights, bias = (given.pop(name) for name in ("input", "weight", "bias"))
    tensors = [traced(node) for node in (src, weights, bias, conv) if node is not None]
    types = {tensor.dtype for tensor in tensors}
    if devices := {tensor.device.type for tensor in tensors} - {"cpu"}:
        return f"it runs on {devices.pop()}"
    if len(types) > 1:
        return "its types differ, as under autocast"
    if not types.issubset(_FLOATS):
        return f"its type is {types.pop()}"
    if not all(node is None or is_weight(node) for node in (weights, bias)):
        return "its weights can change between calls"
    if not is_literal(list(given.values())):
        return "its stride, padding or groups depend on the input's size"
    return None


def match(conv: Node, is_weight: Callable[[Node], bool], taken: set[Node]) -> Match:
    """Of a convolution that has no refusal. Other matches have the nodes in `taken`."""
    given = arguments(conv)
    rank = traced(given["weight"]).ndim - 2

    def per_axis(value: Any) -> Any:
        if isinstance(value, str):
            return value
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * rank if len(values) == 1 else values

    transposed = given.get("transposed", "transpose" in operation(conv))
    geometry = Geometry(
        stride=per_axis(given["stride"]),
        padding=per_axis(given["padding"]),
        dilation=per_axis(given["dilation"]),
        groups=given["groups"],
        output_padding=per_axis(given["output_padding"]) if transposed else None,
    )
    found = Match(conv, [conv], given["input"], geometry, [given["weight"], given["bias"]])
    _take_padding(found)
    while len(found.nodes[-1].users) == 1 and len(found.post_ops) < MAX_POST_OPS:
        (user,) = found.nodes[-1].users
        if user in taken or not (
            _take_batch_norm(found, user, is_weight) or _take_post_op(found, user)
        ):
            break
    return found


def _take_padding(found: Match) -> None:
    pad, geometry, rank = found.src, found.geometry, len(found.geometry.stride)
    name = operation(pad)
    if name not in ("pad", *_PADDINGS) or len(pad.users) > 1:
        return
    given = arguments(pad)
    mode, sides = given.get("mode") or _PADDINGS[name], pad.args[1]
    if (
        geometry.output_padding is None
        and geometry.padding in ("valid", (0,) * rank)
        and is_literal([sides, given.get("value")])
        and not given.get("value")
        and 0 < len(sides) <= 2 * rank
        and min(sides) >= 0
    ):
        last_first = [*zip(sides[::2], sides[1::2], strict=True), *[(0, 0)] * rank][:rank]
        found.geometry = attrs.evolve(
            geometry,
            padding=tuple(reversed(last_first)),
            padding_mode="zeros" if mode == "constant" else mode,
        )
        found.src = pad.args[0]
        found.nodes.insert(0, pad)


def _take_batch_norm(found: Match, norm: Node, is_weight: Callable[[Node], bool]) -> bool:
    # Without a batch axis, a batch norm's channels are not the convolution's.
    if (
        operation(norm) not in _BATCH_NORMS
        or found.nodes[-1] != found.conv
        or not found.channel_axis
    ):
        return False
    given = arguments(norm)
    parts = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if (
        given["input"] != found.conv
        or given.get("training")
        or not is_literal(given["eps"])
        or not all(part is None or is_weight(part) for part in parts)
    ):
        return False
    nodes = [norm]
    if traced(norm) is None:  # the form that gives statistics too
        nodes += norm.users
        if [(node.target, node.args[1:]) for node in nodes[1:]] != [(operator.getitem, (0,))]:
            return False
    found.nodes += nodes
    found.weights += parts
    found.epsilon = given["eps"]
    return True


def _take_post_op(found: Match, node: Node) -> bool:
    name, last, result = operation(node), found.nodes[-1], traced(node)
    if not name or result is None or result.dtype != traced(last).dtype:
        return False
    given = arguments(node)
    others = [value for value in given.values() if value is not last]
    if len(others) != len(given) - 1 or not same_shape(result, traced(last)):
        return False
    if name in ("alias", "clone") or is_idle_dropout(node):
        found.nodes.append(node)
        return True
    op: Eltwise | Binary | None = None
    if name in _ACTIVATIONS and node.args[0] is last and is_literal(others):
        op = _ACTIVATIONS[name](given)
    elif name in ("add", "sub", "mul", "div", "prelu", "_prelu_kernel"):
        op = _arithmetic(found, name, given, others[0], on_left=node.args[0] is last)
    if op is not None:
        found.nodes.append(node)
        found.post_ops.append(op)
    return op is not None


def _arithmetic(
    found: Match, name: str, given: dict[str, Any], other: Any, on_left: bool
) -> Eltwise | Binary | None:
    """It adds `other` to the operands, if the post-op reads it."""
    scale, operand, result = given.get("alpha", 1), traced(other), traced(found.conv)
    commutes = name in ("add", "mul") and scale == 1
    if given.get("rounding_mode") or not is_literal(scale) or not (on_left or commutes):
        return None
    if isinstance(other, int | float):
        other = float(other)
        if not 1e-30 < abs(other) < 1e30:  # it and its reciprocal must be ordinary in f32
            return None
        forms = {"add": (1, other * scale), "sub": (1, -other * scale), "mul": (other, 0)}
        return Eltwise("linear", *forms.get(name, (1 / other, 0)))
    if operand is None or operand.dtype != result.dtype:
        return None
    if name == "prelu":
        # Its slopes lie along axis 1, which is not how other operands broadcast.
        if not found.channel_axis:
            return None
        slopes = operand.view(-1, *[1] * (result.ndim - 2))
        with other.graph.inserting_before(next(iter(found.nodes[-1].users))):
            other = other.graph.call_function(
                torch.ops.aten.reshape, (other, (-1, *slopes.shape[1:]))
            )
        other.meta["val"] = operand = slopes
    found.operands.append(other)
    sizes = [1] * (result.ndim - operand.ndim) + list(operand.shape)
    sizes.append(sizes.pop(found.channel_axis))
    per_channel = all(isinstance(size, int) for size in sizes) and math.prod(sizes[:-1]) == 1
    return Binary("prelu" if "prelu" in name else name, sizes if per_channel else None, scale=scale)
