"""The normalised problem: the only view of a convolution that implementations get."""

import enum
import functools
import math
from typing import Self, cast

import attrs

from primdispatch.core.post_ops import Step, lower
from primdispatch.core.types import ARITHMETIC, F32, Arithmetic
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.memory import MemoryDesc, format_of
from primdispatch.desc.tags import data_tag, parse_tag
from primdispatch.errors import InvalidArguments

Triple = tuple[int, int, int]  # depth, height, width
Extent = tuple[int, int, int, int]  # images, depth, height, width


class Layout(enum.Enum):
    """The dense layouts that executors read and write."""

    CHANNELS_LAST = "channels-last"
    CHANNELS_FIRST = "channels-first"


@attrs.frozen
class Usage:
    """What the array functions know beyond the descriptor."""

    one_call: bool = False  # the primitive serves a `conv` call, not a plan
    irregular_src: bool = False  # sliced, broadcast or of another type: it must be copied


@attrs.frozen
class Tensor:
    """The source or the destination."""

    dtype: str
    tag: str
    layout: Layout | None  # what the tag says; None for blocked and unusual tags
    dense_as: frozenset[Layout]  # both, where one channel or one pixel makes them the same


@attrs.frozen(kw_only=True, cache_hash=True)
class Problem:
    """A convolution with three spatial axes, one-based dilation and channels per group."""

    rank: int  # spatial axes of the original; the leading others have size 1
    batch: int
    groups: int
    ic: int
    oc: int
    in_size: Triple
    out_size: Triple
    kernel: Triple
    strides: Triple
    dilation: Triple
    pad_l: Triple  # negative crops
    pad_r: Triple  # never negative: `out_size` already leaves out the unused cells
    padding_mode: str
    src: Tensor
    dst: Tensor
    weights: MemoryDesc
    bias_dtype: str | None
    steps: tuple[Step, ...]
    step_parameters: tuple[tuple[float, float], ...]
    prop_kind: str
    algorithm: str
    fpmath: str
    one_call: bool
    packs_each_call: bool

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        if "f64" in (self.weights.dtype, self.dst.dtype):
            return ARITHMETIC["f64"]
        return ARITHMETIC.get(self.src.dtype, F32)

    @functools.cached_property
    def has_bias(self) -> bool:
        return self.bias_dtype is not None

    @functools.cached_property
    def reads_dst(self) -> bool:
        return any(step.source == "dst" for step in self.steps)

    @functools.cached_property
    def in_channels(self) -> int:
        return self.groups * self.ic

    @functools.cached_property
    def out_channels(self) -> int:
        return self.groups * self.oc

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @functools.cached_property
    def extent(self) -> Extent:
        return (self.batch, *self.out_size)

    @functools.cached_property
    def pixels(self) -> int:
        """Output positions in the whole batch."""
        return math.prod(self.extent)

    @functools.cached_property
    def src_elements(self) -> int:
        return self.batch * math.prod(self.in_size) * self.in_channels

    @functools.cached_property
    def dst_elements(self) -> int:
        return self.pixels * self.out_channels

    @functools.cached_property
    def data_bytes(self) -> int:
        return (self.src_elements + self.dst_elements) * self.arithmetic.itemsize

    @functools.cached_property
    def weights_elements(self) -> int:
        return self.out_channels * self.ic * self.taps

    @functools.cached_property
    def flops(self) -> int:
        """Operations of the direct algorithm."""
        return 2 * self.pixels * self.weights_elements

    @functools.cached_property
    def is_padded(self) -> bool:
        """Whether any window reaches outside the source."""
        axes = zip(self.windows, self.in_size, strict=True)
        return any(window.start < 0 or window.stop > size for window, size in axes)

    @functools.cached_property
    def windows(self) -> tuple[range, ...]:
        """On each axis, the source cells that all outputs together read."""
        return tuple(self.window(axis, 0, size) for axis, size in enumerate(self.out_size))

    def spatial(self, values: Triple) -> tuple[int, ...]:
        """Only the axes that the user gave."""
        return values[3 - self.rank :]

    def window(self, axis: int, start: int, count: int) -> range:
        """The source cells that `count` outputs from `start` read. It may reach into padding."""
        first = start * self.strides[axis] - self.pad_l[axis]
        span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return range(first, first + (count - 1) * self.strides[axis] + span)

    def window_extent(self, extent: Extent) -> Extent:
        """The source box, padding included, that an output box of this size reads."""
        depth, height, width = (len(self.window(a, 0, n)) for a, n in enumerate(extent[1:]))
        return (extent[0], depth, height, width)

    def cut(self, start: Extent, extent: Extent) -> tuple[tuple[range, ...], Self]:
        """The source cells that an output box reads, and its problem on those cells alone.

        Zero padding stays padding. In the other modes the cells reach past the source's edges,
        and the problem has no padding left.
        """
        windows = cells = [
            self.window(axis, start[axis + 1], extent[axis + 1]) for axis in range(3)
        ]
        if self.padding_mode == "zeros":
            cells = [
                range(min(max(w.start, 0), size), min(max(w.stop, 0), size))
                for w, size in zip(windows, self.in_size, strict=True)
            ]
        pairs = list(zip(windows, cells, strict=True))
        return tuple(cells), attrs.evolve(
            self,
            batch=extent[0],
            out_size=extent[1:],
            in_size=cast(Triple, tuple(map(len, cells))),
            pad_l=cast(Triple, tuple(c.start - w.start if c else len(w) for w, c in pairs)),
            pad_r=cast(Triple, tuple(w.stop - c.stop if c else 0 for w, c in pairs)),
            padding_mode="zeros",
        )


def normalise(desc: ConvDesc, attr: Attr, usage: Usage) -> Problem:
    """The one step between descriptors and implementations."""
    if attr.dst_dtype not in (None, desc.dst.dtype):
        raise InvalidArguments(
            f"dst_dtype is {attr.dst_dtype}, but the descriptor's dst is {desc.dst.dtype}"
        )

    def triple(values: tuple[int, ...], filler: int) -> Triple:
        return cast(Triple, (filler,) * (3 - desc.rank) + values)

    lowered = [lower(op, desc.dst.dims) for op in attr.post_ops]
    return Problem(
        rank=desc.rank,
        batch=desc.src.dims[0],
        groups=desc.groups,
        ic=desc.src.dims[1] // desc.groups,
        oc=desc.dst.dims[1] // desc.groups,
        in_size=triple(desc.src.dims[2:], 1),
        out_size=triple(desc.dst.dims[2:], 1),
        kernel=triple(desc.kernel, 1),
        strides=triple(desc.strides, 1),
        dilation=triple(tuple(dilate + 1 for dilate in desc.dilates), 1),
        pad_l=triple(desc.padding_l, 0),
        pad_r=triple(tuple(max(0, pad) for pad in desc.padding_r), 0),
        padding_mode=desc.padding_mode,
        src=_tensor(desc.src, regular=not usage.irregular_src),
        dst=_tensor(desc.dst, regular=True),
        weights=desc.weights,
        bias_dtype=desc.bias.dtype if desc.bias else None,
        steps=tuple(step for step, _ in lowered),
        step_parameters=tuple(parameters for _, parameters in lowered),
        prop_kind=desc.prop_kind,
        algorithm=desc.algorithm,
        fpmath=attr.fpmath,
        one_call=usage.one_call,
        packs_each_call=usage.one_call or format_of(desc.weights) is not None,
    )


def _tensor(desc: MemoryDesc, regular: bool) -> Tensor:
    ndim = len(desc.dims)
    layouts = {
        parse_tag("axb", ndim): Layout.CHANNELS_LAST,
        parse_tag("abx", ndim): Layout.CHANNELS_FIRST,
    }
    stored = format_of(desc)
    layout = layouts.get(stored) if stored else Layout.CHANNELS_LAST
    if layout is None:
        return Tensor(desc.dtype, desc.tag, None, frozenset())
    both = desc.dims[1] == 1 or math.prod(desc.dims[2:]) == 1
    dense_as = frozenset((Layout if both else [layout]) if regular else ())
    return Tensor(desc.dtype, data_tag(ndim - 2, layout is Layout.CHANNELS_LAST), layout, dense_as)
