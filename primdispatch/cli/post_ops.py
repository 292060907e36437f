"""benchdnn's grammar of post-ops, such as sum:0.5+add:f32:per_oc+relu."""

from primdispatch.cli import grammar
from primdispatch.cli.grammar import filled, masked, number
from primdispatch.desc import checks
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.post_ops import BINARY_OPS, ELTWISE_DEFAULTS, Binary, Eltwise, PostOp, Sum
from primdispatch.errors import InvalidArguments

_RENAMED = {"logistic": "sigmoid", "swish": "silu", "gelu_erf": "gelu", "clip_v2": "clip"}
_NAMES = ("sum", *ELTWISE_DEFAULTS, *_RENAMED, "bounded_relu", *BINARY_OPS)
# benchdnn takes a missing alpha or beta as 0. These names are ours alone, and keep our defaults.
_NOT_BENCHDNNS = ("leaky_relu", "silu")


def parse_post_ops(text: str, dst: MemoryDesc, channel_axis: int = 1) -> list[PostOp]:
    result = []
    for part in grammar.parts(text):
        name, *fields = part.split(":")
        with grammar.naming("--attr-post-ops", part):
            checks.choice("the name", name, _NAMES)
            result.append(_post_op(name, fields, dst, channel_axis))
    return result


def _post_op(name: str, fields: list[str], dst: MemoryDesc, channel_axis: int) -> PostOp:
    if name == "sum":
        scale, zero_point, dtype = filled(fields, "1", "0", dst.dtype)
        if dtype != dst.dtype:
            raise InvalidArguments(f"the type must be the destination's, {dst.dtype}")
        return Sum(number(scale), grammar.integer(zero_point))
    if name == "prelu":
        return Binary(name, masked(filled(fields, "common")[0], dst.dims, channel_axis))
    if name in BINARY_OPS:
        dtype, mask, tag = filled(fields, "f32", "common", "any")
        if tag != "any":
            raise InvalidArguments("the tag must be any: an operand is stored like the result")
        return Binary(name, masked(mask, dst.dims, channel_axis), dtype)
    if name in _NOT_BENCHDNNS and not fields:
        return Eltwise(name)
    values = [number(field) for field in filled(fields, "0", "0")]
    if name == "bounded_relu":
        return Eltwise("clip", 0, values[0])
    name = _RENAMED.get(name, name)
    # oneDNN ignores the values that a function does not take, and frameworks do pass some.
    return Eltwise(name, *values[: len(ELTWISE_DEFAULTS[name])])
