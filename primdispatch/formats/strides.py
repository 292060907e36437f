"""benchdnn's --strides, such as 8x4x1::21x7x1, as the layouts with the same order of axes."""

import string

from primdispatch.desc.operation import Desc
from primdispatch.errors import InvalidArguments
from primdispatch.formats import grammar

_FLAGS = ("stag", "wtag", "dtag")


def tags_of(text: str, desc: Desc) -> dict[str, str]:
    """The options that stand for the strides that are given."""
    if not text.strip(":"):
        return {}
    with grammar.naming("--strides", text):
        parts = text.lower().split(":")
        if len(parts) != len(_FLAGS):
            raise InvalidArguments("write it as SRC:WEIGHTS:DST, of which any may be empty")
        tensors = zip(_FLAGS, parts, (desc.src, desc.weights, desc.dst), strict=True)
        return {flag: _tag(part, tensor.dims) for flag, part, tensor in tensors if part}


def _tag(text: str, dims: tuple[int, ...]) -> str:
    strides = [grammar.integer(stride) for stride in text.split("x")]
    if len(strides) != len(dims):
        raise InvalidArguments(f"it has {len(strides)} strides for a tensor of {len(dims)} axes")
    long_axes = [axis for axis, size in enumerate(dims) if size > 1]
    if any(strides[axis] < 1 for axis in long_axes):
        raise InvalidArguments("a stride below 1 is not supported")
    # An axis of size 1 may stand anywhere, so one of the usual orders is preferred if it fits.
    axes = range(len(dims))
    usual = (axes, (0, *axes[2:], 1), (*axes[:-2], axes[-1], axes[-2]))
    for order in (*usual, sorted(axes, key=lambda axis: -strides[axis])):
        steps = [strides[axis] for axis in order if axis in long_axes]
        if steps == sorted(steps, reverse=True):
            break
    return "".join(string.ascii_lowercase[axis] for axis in order)
