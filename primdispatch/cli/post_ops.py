"""benchdnn's grammar of post-ops, such as sum:0.5+add:f32:per_oc+relu."""

import re

from primdispatch.desc import checks
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.post_ops import BINARY_OPS, ELTWISE_DEFAULTS, Binary, Eltwise, PostOp, Sum
from primdispatch.errors import InvalidArguments

_RENAMED = {"logistic": "sigmoid", "swish": "silu", "gelu_erf": "gelu", "clip_v2": "clip"}
# benchdnn takes a missing alpha or beta as 0. These names are ours alone, and keep our defaults.
_NOT_BENCHDNNS = ("leaky_relu", "silu")
_MASKS = {
    "common": 0,
    "per_dim_0": 1,
    "per_dim_1": 2,
    "per_oc": 2,
    "per_dim_01": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
    "per_tensor": -1,
}


def parse_post_ops(text: str, dst: MemoryDesc) -> list[PostOp]:
    result = []
    # A plus before a digit belongs to a number, as in 1e+3.
    for part in re.split(r"\+(?![0-9])", text.lower()) if text else ():
        name, *fields = part.split(":")
        try:
            result.append(_post_op(name, fields, dst))
        except InvalidArguments as error:
            raise InvalidArguments(f"--attr-post-ops {checks.shown(part)}: {error}") from None
    return result


def _post_op(name: str, fields: list[str], dst: MemoryDesc) -> PostOp:
    checks.choice("the name", name, ("sum", *ELTWISE_DEFAULTS, *_RENAMED, *BINARY_OPS))
    if name == "sum":
        scale, zero_point, dtype = _filled(fields, "1", "0", dst.dtype)
        if dtype != dst.dtype:
            raise InvalidArguments(f"the type must be the destination's, {dst.dtype}")
        if not re.fullmatch(r"-?[0-9]{1,12}", zero_point):
            raise InvalidArguments("the zero point must be an integer")
        return Sum(_number(scale), int(zero_point))
    if name == "prelu":
        return Binary(name, _shape(_filled(fields, "common")[0], dst.dims))
    if name in BINARY_OPS:
        dtype, mask, tag = _filled(fields, "f32", "common", "any")
        if tag != "any":
            raise InvalidArguments("the tag must be any: an operand is stored like the result")
        return Binary(name, _shape(mask, dst.dims), dtype)
    if name in _NOT_BENCHDNNS and not fields:
        return Eltwise(name)
    return Eltwise(_RENAMED.get(name, name), *map(_number, _filled(fields, "0", "0")))


def _filled(fields: list[str], *defaults: str) -> list[str]:
    if len(fields) > len(defaults):
        raise InvalidArguments(f"it has {len(fields)} values, and takes at most {len(defaults)}")
    return [*fields, *defaults[len(fields) :]]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidArguments(f"{checks.shown(text)} is not a number") from None


def _shape(mask: str, dims: tuple[int, ...]) -> tuple[int, ...]:
    """Bit n of the mask gives the operand one value for each index of axis n."""
    is_number = re.fullmatch(r"[0-9]{1,9}", mask)
    bits = int(mask) if is_number else _MASKS[checks.choice("the mask", mask, _MASKS)]
    if bits >= 1 << len(dims):
        raise InvalidArguments(f"the mask names an axis beyond the result's {len(dims)}")
    return tuple(size if bits >> axis & 1 else 1 for axis, size in enumerate(dims))
