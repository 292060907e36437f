"""benchdnn's grammar of scales and zero points, such as src:common:0.5+wei:per_oc."""

import math
import re
from collections.abc import Iterator
from typing import Any

from primdispatch.cli import grammar
from primdispatch.cli.requests import Options
from primdispatch.desc import checks
from primdispatch.desc.dtypes import BYTES
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.operation import Desc, data_of
from primdispatch.errors import InvalidArguments

MAX_CHANNELS = 1 << 20  # that have a value each

_TENSORS = {"src": "src", "src0": "src", "wei": "weights", "dst": "dst"}
_BYTE_SCALE = 1 / 64  # real values near 1 then span most of a byte


def parse_quantisation(options: Options, desc: Desc) -> dict[str, Any]:
    """The fields of `Attr`. Values that are not given are made up, to keep the result in range."""
    scales = options.get("attr-scales", "")
    if oscale := options.get("attr-oscale"):  # the old form, of one scale for the sums
        scales = "+".join(filter(None, (f"wei:{oscale}", scales)))
    fields: dict[str, Any] = {}
    for tensor, count, value in _parts("--attr-scales", scales, desc):
        scale = grammar.number(value) if value else _usual_scale(tensor, desc, scales)
        fields[f"{tensor}_scale"] = [scale * (1 + channel % 7 / 8) for channel in range(count)]
    points = options.get("attr-zero-points", "")
    for tensor, count, value in _parts("--attr-zero-points", points, desc):
        point = grammar.integer(value) if value else 3
        fields[f"{tensor}_zero_point"] = [point + channel % 5 for channel in range(count)]
    return fields


def _parts(flag: str, text: str, desc: Desc) -> Iterator[tuple[str, int, str]]:
    """(tensor, how many values, the first of them)."""
    for part in grammar.parts(text):
        with grammar.naming(flag, part):
            name, *rest = part.split(":")
            tensor = _TENSORS[checks.choice("the argument", name, _TENSORS)]
            mask, value = grammar.filled(rest, "common", "")
            value = value.removesuffix("*")  # old files mark the values that come at run time
            if value:
                grammar.number(value) if flag == "--attr-scales" else grammar.integer(value)
            count = _count(tensor, mask, desc)
        yield tensor, count, value


def _count(tensor: str, mask: str, desc: Desc) -> int:
    if mask in ("common", "0"):
        return 1
    if tensor != "weights":
        raise InvalidArguments("only the weights take a value for each channel; use common")
    result, axes = data_of(desc)[1].dims, len(desc.weights.dims)
    if isinstance(desc, MatmulDesc):
        channels, bits = result[-1], 1 << axes - 1
    else:
        channels, bits = result[1], 3 if axes > len(result) else 1
    if mask != "per_oc" and grammar.mask_bits(mask, axes, 0) != bits:
        raise InvalidArguments(f"the mask must be common (0) or per_oc ({bits})")
    if channels > MAX_CHANNELS:
        raise InvalidArguments(f"per_oc takes at most {MAX_CHANNELS:,} channels")
    return max(1, channels)


def _usual_scale(tensor: str, desc: Desc, scales: str) -> float:
    src, dst = data_of(desc)
    if tensor != "weights":
        return _BYTE_SCALE if (src if tensor == "src" else dst).dtype in BYTES else 0.5
    if desc.weights.dtype not in BYTES:
        return 0.5
    terms = (
        src.dims[-1] if isinstance(desc, MatmulDesc) else math.prod(desc.weights.dims) / dst.dims[1]
    )
    # It stands in for the others' scales where those are missing.
    given = set(re.findall("src|dst", scales.lower()))
    scale = _BYTE_SCALE / math.sqrt(max(terms, 1)) / 2
    scale *= _BYTE_SCALE if src.dtype in BYTES and "src" not in given else 1
    return scale / (_BYTE_SCALE if dst.dtype in BYTES and "dst" not in given else 1)
