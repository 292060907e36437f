"""A fused convolution at run time: channels-last arrays in and out, and a plan for each size."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

import primdispatch as pdx
from primdispatch.api.arrays import as_array, as_tensor
from primdispatch.desc.attr import attr_from_keywords
from primdispatch.desc.dtypes import Array
from primdispatch.desc.post_ops import PostOp

_PLANS_KEPT = 16
_CHOICES = ("heuristics", "impl", "skip", "max_isa", "max_scratch", "fpmath", "deterministic")


def checked_choices(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Attr` that choose an implementation. The model sets the others."""
    attr = attr_from_keywords(keywords)
    if others := keywords.keys() - _CHOICES:
        raise pdx.InvalidArguments(
            f"{min(others)} comes from the model and PyTorch; the options are {', '.join(_CHOICES)}"
        )
    return {name: getattr(attr, name) for name in keywords}


@attrs.frozen(kw_only=True)
class Geometry:
    stride: tuple[int, ...]
    padding: Any
    padding_mode: str = "zeros"
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None  # None unless it is transposed


@attrs.frozen
class Recipe:
    """All about a layer but its weights and its source's size."""

    geometry: Geometry
    epsilon: float
    post_ops: tuple[PostOp, ...]
    choices: tuple[tuple[str, Any], ...]

    def plan(self, src: Array, weights: Sequence[Any], threads: int) -> pdx.Plan:
        options = attrs.asdict(self.geometry, recurse=False)
        transposed = self.geometry.output_padding is not None
        del options["padding_mode" if transposed else "output_padding"]
        kernel, bias, *norm = weights
        if norm:
            kernel, bias = self._folded(kernel, bias, *norm)
        planner = pdx.plan_conv_transpose if transposed else pdx.plan_conv
        options |= {"layout": "channels_last", "post_ops": self.post_ops, "threads": threads}
        return planner(src, kernel, bias, **options, **dict(self.choices))

    def _folded(
        self, kernel: Any, bias: Any, gain: Any, offset: Any, mean: Any, variance: Any
    ) -> tuple[Any, Any]:
        """The kernel and bias that do the batch norm too."""
        scale = (variance.double() + self.epsilon).rsqrt() * (1 if gain is None else gain)
        shift = ((0 if bias is None else bias) - mean.double()) * scale
        shift += 0 if offset is None else offset
        groups = self.geometry.groups
        # A kernel is (groups * out, in, ...), or (groups * in, out, ...) when transposed.
        channels = (-1, 1) if self.geometry.output_padding is None else (1, -1)
        scale = scale.to(torch.promote_types(kernel.dtype, torch.float32))
        scale = scale.view(groups, *channels, *[1] * (kernel.ndim - 2))
        return (kernel.unflatten(0, (groups, -1)) * scale).flatten(0, 1), shift


class Layer:
    """It reads the weights only to make a plan, so it must be given the same ones each time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._adds_in_place = any(isinstance(op, pdx.Sum) for op in recipe.post_ops)
        self._plans: dict[tuple[tuple[int, ...], int], pdx.Plan] = {}
        self.latest: pdx.Plan | None = None

    def run(self, weights: Sequence[Any], src: Array, *operands: Array) -> Any:
        """With a `Sum`, the last operand is overwritten by the result."""
        key = src.shape, torch.get_num_threads()
        self.latest = plan = self._plans.get(key) or self._plan(weights, src, key[1])
        if self._adds_in_place:
            return plan(src, operands[-1], operands[:-1])
        return plan(src, None, operands)

    def _plan(self, weights: Sequence[Any], src: Array, threads: int) -> pdx.Plan:
        kept = [(key, plan) for key, plan in self._plans.items() if key[1] == threads]
        if kept:
            plan = kept[-1][1].for_shape(src.shape)
        else:
            plan = self._recipe.plan(src, weights, threads)
        # A new dict, since other threads may be reading the old one.
        self._plans = dict([*kept, ((src.shape, threads), plan)][-_PLANS_KEPT:])
        return plan


def to_array(tensor: Any, ndim: int, channel_axis: int) -> Array:
    """With `ndim` axes, and the channels last. It copies only a tensor that is stored otherwise."""
    if tensor.ndim < ndim:
        tensor = tensor[(None,) * (ndim - tensor.ndim)]
    return as_array("src", tensor.movedim(channel_axis, -1).contiguous(), detach=True)


def to_tensor(array: Array, channel_axis: int) -> Any:
    return as_tensor(array).movedim(-1, channel_axis)
