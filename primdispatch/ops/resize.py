"""Resizing images, to the nearest cell or linearly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch.core.strides import Shape
from primdispatch.desc import checks
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.ops.arguments import Arguments, Description, Function
from primdispatch.ops.images import Images, PerChannel
from primdispatch.ops.types import float_type, own_type
from primdispatch.ops.window import triple

# Where in the source an output lies, given the source's cells for each output.
COORDINATES = {
    "asymmetric": lambda outputs, step: outputs * step,
    "centres": lambda outputs, step: (outputs + 0.5) * step,
    "half_pixel": lambda outputs, step: (outputs + 0.5) * step - 0.5,
    # ONNX divides by the scale, and in f32 that can be another cell.
    "asymmetric_by_scale": lambda outputs, step: outputs / (1 / step),
    "centres_by_scale": lambda outputs, step: (outputs + 0.5) / (1 / step),
    "half_pixel_by_scale": lambda outputs, step: (outputs + 0.5) / (1 / step) - 0.5,
    "corners": lambda outputs, step: (outputs.astype(float) * step).astype(outputs.dtype),
}
# How that place becomes a cell; "linear" mixes the two around it.
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "linear": np.floor,
}
_MODES = {
    "nearest": ("asymmetric", "floor"),
    "nearest-exact": ("centres", "floor"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), ("half_pixel", "linear")),
}
_EXACT_RATIOS = {"nearest": (1, 2), "nearest-exact": ()}


class Taps(NamedTuple):
    """For each output along one axis: two cells, and the share of the second."""

    low: Array
    high: Array
    share: Array


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class Resize(PerChannel):
    operation = "resize"

    steps: tuple[float, ...]  # the source's cells for each output, along the three axes
    coordinates: str
    rounding: str

    @property
    def is_linear(self) -> bool:
        return self.rounding == "linear"

    @property
    def flops(self) -> int:
        return self.dst_elements * (2 << self.rank if self.is_linear else 1)

    @property
    def title(self) -> str:
        mode = "linear" if self.is_linear else "nearest"
        return f"{mode} resize of {self.shown(self.in_size)} to {self.shown(self.out_size)}"

    def window(self, axis: int, start: int, count: int) -> range:
        low, high, _ = self._taps_of(axis, np.array([start, start + count - 1]))
        return range(low[0], high[1] + 1)

    def source_extent(self, extent: Shape) -> Shape:
        axes = zip(extent[1:], self.steps, self.in_size, strict=True)
        return (extent[0], *(min(math.ceil(n * step) + 3, size) for n, step, size in axes))

    def taps_along(self, axis: int) -> Taps:
        whole, outputs, origin = self.place(axis)
        low, high, share = whole._taps_of(axis, outputs)
        return Taps(low - origin, high - origin, share)

    def _taps_of(self, axis: int, outputs: Array) -> Taps:
        # Which cell is nearest is settled in f32, as PyTorch and ONNX Runtime settle it.
        dtype, last = np.float64 if self.is_linear else np.float32, self.in_size[axis] - 1
        places = COORDINATES[self.coordinates](outputs.astype(dtype), float(self.steps[axis]))
        places = np.clip(places, 0, last)
        low = ROUNDINGS[self.rounding](places).astype(np.int64)
        if not self.is_linear:
            return Taps(low, low, np.zeros(len(low)))
        # A cell with no share is not read, so that its NaN stays where it is.
        return Taps(low, np.where(places > low, low + 1, low), places - low)


def _sizes(keywords: Any, cells: Shape) -> tuple[Shape, list[float]]:
    """The result's size, and the source's cells for each output."""
    size, factor = keywords["size"], keywords["scale_factor"]
    if size and factor and keywords.get("mapping"):
        return size, [1 / each for each in factor]
    if (size is None) == (factor is None):
        raise InvalidArguments("give either size or scale_factor")
    if size is not None:
        outputs = checks.per_axis("size", size, len(cells), least=1)
        return outputs, [n / count for n, count in zip(cells, outputs, strict=True)]
    given = checks.one_per_axis("scale_factor", factor, len(cells))
    factors = [checks.real("scale_factor", each) for each in given]
    sizes = [n * each for n, each in zip(cells, factors, strict=True)]
    if not all(1 <= n <= checks.MAX_INTEGER for n in sizes):
        raise InvalidArguments(f"scale_factor {factors} gives no usable size for {cells}")
    return tuple(map(math.floor, sizes)), [1 / each for each in factors]


def _describe(given: Arguments) -> Description:
    keywords = given.keywords
    images = Images(given, (keywords["size"], keywords["scale_factor"]))
    cells, mode = images.dims[2:], checks.choice("mode", keywords["mode"], _MODES)
    outputs, steps = _sizes(keywords, cells)
    # A graph may name a pair that no mode has.
    coordinates, rounding = keywords.get("mapping") or _MODES[mode]
    # Whatever the factor, PyTorch takes an axis that keeps its size, or doubles it, at its word.
    exact = () if keywords.get("mapping") else _EXACT_RATIOS.get(mode, (1,))
    axes = zip(cells, outputs, steps, strict=True)
    steps = [n / count if count / n in exact else step for n, count, step in axes]
    checks.instance("align_corners", keywords["align_corners"], bool)
    if keywords["align_corners"]:
        if rounding != "linear" and not keywords.get("mapping"):
            raise InvalidArguments(f"align_corners is for linear modes, not {mode!r}")
        steps = [(n - 1) / max(count - 1, 1) for n, count in zip(cells, outputs, strict=True)]
        coordinates = "corners"
    dtype = given.forms["src"].dtype
    keeps_type = rounding != "linear" and not given.attr.post_ops and own_type(dtype) != "u64"
    return images.description(
        Resize,
        (*images.dims[:2], *outputs),
        own_type(dtype) if keeps_type else float_type(dtype),
        out_size=triple(outputs),
        steps=(1.0, 1.0, *steps)[-3:],
        coordinates=coordinates,
        rounding=rounding,
        **images.sizes,
    )


RESIZE = Function("resize", {"src": "src"}, _describe)
