"""From arrays and keywords with PyTorch's meanings to descriptors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch.core.counting import ceil_div
from primdispatch.core.problem import Usage
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr, attr_from_keywords
from primdispatch.desc.conv import ConvDesc, output_size
from primdispatch.desc.dtypes import FLOATS, NAMES, NUMPY_DTYPES, Array
from primdispatch.desc.memory import MAX_ELEMENTS, MemoryDesc
from primdispatch.desc.post_ops import Binary, PostOp, broadcast_shape
from primdispatch.desc.tags import data_tag, spatial_letters
from primdispatch.errors import InvalidArguments

_CALL_KEYWORDS = ("operands", "out")


class Options(NamedTuple):
    """The keywords of `conv` and `plan_conv`, unchecked."""

    stride: Any
    padding: Any
    padding_mode: Any
    dilation: Any
    groups: Any
    layout: Any
    weights_layout: Any
    algorithm: Any
    attr: Mapping[str, Any]


class Source(NamedTuple):
    """All that is read of `src`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]


@attrs.frozen
class Axes:
    """The order of a caller's axes."""

    letters: str  # of "ndhwc" or "oidhw"
    _index: tuple[slice | None, ...]
    _order: tuple[int, ...]

    @classmethod
    def of(cls, letters: str, canonical: str) -> "Axes":
        missing = "".join(letter for letter in canonical if letter not in letters)
        order = tuple((missing + letters).index(letter) for letter in canonical)
        return cls(letters, (None,) * len(missing) + (slice(None),), order)

    def view(self, array: Array) -> Array:
        """With all five axes, in the canonical order."""
        return array[self._index].transpose(self._order)

    def pick(self, values: Sequence[int], letters: str) -> tuple[int, ...]:
        """One of `values` per letter; 1 for an axis that the caller lacks."""
        own = dict(zip(self.letters, values, strict=True))
        return tuple(own.get(letter, 1) for letter in letters)


@attrs.frozen
class Description:
    desc: ConvDesc
    attr: Attr
    usage: Usage
    data: Axes
    weights: Axes
    out_shape: tuple[int, ...]
    stored_order: str  # of the result's axes in memory
    post_ops: tuple[PostOp, ...]  # with shapes in the caller's order


def describe(
    src: Source,
    weights: Array,
    bias: Array | None,
    options: Options,
    operands: Sequence[Array] | None,
) -> Description:
    """`operands` are those of a single call, and None for a plan."""
    for name in _CALL_KEYWORDS:
        if name in options.attr:
            raise InvalidArguments(f"{name} belongs to each call of a plan: plan(src, {name}=...)")
    attr = attr_from_keywords(options.attr, (*Options._fields[:-1], *_CALL_KEYWORDS))
    if not 3 <= weights.ndim <= 5:
        raise InvalidArguments(
            f"weights need two channel axes and 1 to 3 spatial axes, got shape {weights.shape}"
        )
    rank = weights.ndim - 2
    space = spatial_letters(rank)
    logical = "nc" + space
    data = _data_axes(options.layout, rank, src.shape, weights.shape)
    weights_axes = _weights_axes(options.weights_layout, space)
    batch, channels, *in_size = data.pick(src.shape, logical)
    oc, ic, *kernel = weights_axes.pick(weights.shape, "oi" + space)

    groups = checks.integer("groups", options.groups, least=1)
    if 0 in weights.shape:
        raise InvalidArguments(f"weights are empty: shape {weights.shape}")
    if oc % groups:
        raise InvalidArguments(f"groups={groups} does not divide the {oc} outputs of weights")
    if channels != ic * groups:
        raise InvalidArguments(
            f"src {src.shape} has {channels} channels as {data.letters}, but weights "
            f"{weights.shape} as {weights_axes.letters} take {ic * groups} with groups={groups}"
        )
    if bias is not None and bias.shape != (oc,):
        raise InvalidArguments(f"bias has shape {bias.shape}, expected ({oc},)")

    strides = checks.per_axis("stride", options.stride, rank, least=1)
    dilation = checks.per_axis("dilation", options.dilation, rank, least=1)
    padding = _padding(options.padding, in_size, kernel, strides, dilation)
    out_size = map(output_size, in_size, kernel, strides, dilation, map(sum, padding))
    dst_dims = (batch, oc, *out_size)
    out_shape = tuple(dst_dims[logical.index(letter)] for letter in data.letters)
    if math.prod(out_shape) > MAX_ELEMENTS or max(out_shape) > checks.MAX_INTEGER:
        raise InvalidArguments(
            f"src {src.shape} with padding {padding} gives a result too large to hold: {out_shape}"
        )

    src_type, weights_type, dst_type = _types(src.dtype, weights.dtype)
    tag, dense = _stored_tag(src, data, rank)
    desc = ConvDesc(
        MemoryDesc((batch, channels, *in_size), src_type, tag),
        MemoryDesc((groups,) * (groups > 1) + (oc // groups, ic, *kernel), weights_type),
        MemoryDesc(dst_dims, attr.dst_dtype or dst_type, tag),
        None if bias is None else MemoryDesc((oc,), dst_type, "x"),
        strides,
        [step - 1 for step in dilation],
        [before for before, _ in padding],
        [after for _, after in padding],
        algorithm=options.algorithm,
        padding_mode=options.padding_mode,
    )
    post_ops = _in_logical_order(attr.post_ops, operands, data, logical, out_shape)
    usage = Usage(operands is not None, not dense or src.dtype != NUMPY_DTYPES[src_type])
    stored_order = "".join(letter for letter in tag if letter in data.letters)
    return Description(
        desc,
        attrs.evolve(attr, post_ops=post_ops),
        usage,
        data,
        weights_axes,
        out_shape,
        stored_order,
        attr.post_ops,
    )


def _data_axes(layout: Any, rank: int, src: tuple[int, ...], weights: tuple[int, ...]) -> Axes:
    first, last = data_tag(rank, channels_last=False), data_tag(rank, channels_last=True)
    names = {first: first, last: last, "channels_first": first, "channels_last": last}
    argument = f"layout, for {rank} spatial axes,"
    letters = first if layout is None else names[checks.choice(argument, layout, names)]
    if len(src) not in (rank + 1, rank + 2):
        raise InvalidArguments(
            f"src has shape {src}, but weights {weights} call for {rank + 2} axes ({letters}), "
            f"or {rank + 1} without a batch"
        )
    return Axes.of(letters[-len(src) :], "ndhwc")


def _weights_axes(layout: Any, space: str) -> Axes:
    names = (f"oi{space}", f"o{space}i", f"{space}io")
    letters = names[0] if layout is None else checks.choice("weights_layout", layout, names)
    return Axes.of(letters, "oidhw")


def _padding(
    padding: Any,
    in_size: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
) -> list[tuple[int, int]]:
    """(before, after) for each axis."""
    if not isinstance(padding, str):
        return [_pair(entry) for entry in checks.one_per_axis("padding", padding, len(kernel))]
    if checks.choice("padding", padding, ("same", "valid")) == "valid":
        return [(0, 0)] * len(kernel)
    totals = (
        max(0, (ceil_div(size, stride) - 1) * stride + (taps - 1) * step + 1 - size)
        for size, taps, stride, step in zip(in_size, kernel, strides, dilation, strict=True)
    )
    return [(total // 2, total - total // 2) for total in totals]


def _pair(entry: Any) -> tuple[int, int]:
    sides = checks.integers("padding", entry if checks.is_sequence(entry) else (entry, entry))
    if len(sides) != 2:
        raise InvalidArguments(
            f"each entry of padding is an integer or (before, after), got {checks.shown(entry)}"
        )
    return sides[0], sides[1]


def _types(src: np.dtype[Any], weights: np.dtype[Any]) -> tuple[str, str, str]:
    """Of the source, the weights and, by default, the result."""
    src_name, weights_name = (
        NAMES.get(dtype if dtype.isnative else dtype.newbyteorder(), "") for dtype in (src, weights)
    )
    if {src_name, weights_name} <= {"s8", "u8"}:
        return src_name, weights_name, "s32"
    name = src_name if src_name in FLOATS else "f32" if src.itemsize <= 2 else "f64"
    return name, name, name


def _stored_tag(src: Source, data: Axes, rank: int) -> tuple[str, bool]:
    """The tag of the source and the result, and whether the source is dense in it."""
    last = data_tag(rank, channels_last=True)
    own = last if data.letters.endswith("c") else data_tag(rank, channels_last=False)
    for tag in (own, last):
        step, dense = src.dtype.itemsize, True
        for size, stride in zip(
            *(data.pick(v, tag[::-1]) for v in (src.shape, src.strides)), strict=True
        ):
            dense &= size == 1 or stride == step
            step *= size
        if dense or not step:
            return tag, True
    return own, False


def _in_logical_order(
    post_ops: Sequence[PostOp],
    operands: Sequence[Array] | None,
    data: Axes,
    logical: str,
    out_shape: tuple[int, ...],
) -> list[PostOp]:
    """In a single call an operand tells its own shape, which spares broadcasting it."""
    given, result = enumerate(operands or ()), []
    for op in post_ops:
        if isinstance(op, Binary):
            name, shape = f"post_ops: Binary({op.op!r})", op.shape
            index, operand = next(given, (0, None))
            if shape is None and operand is not None:
                name, shape = f"operands[{index}]", operand.shape
            if shape is not None:
                shape = data.pick(broadcast_shape(name, shape, out_shape), logical)
                op = attrs.evolve(op, shape=shape)
        result.append(op)
    return result
