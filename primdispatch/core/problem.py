"""The normalised problem: the only view of an operation that implementations get."""

import enum
import functools
import math
from typing import Literal, Self, cast

import attrs

from primdispatch.core.counting import ceil_div
from primdispatch.core.post_ops import Step
from primdispatch.core.types import (
    BYTE_RANGES,
    F32,
    F32_EXACT,
    F64,
    F64_EXACT,
    S64,
    Arithmetic,
    arithmetic_for,
    integer_range,
    itemsize,
)
from primdispatch.desc.dtypes import FLOATS
from primdispatch.desc.memory import MemoryDesc

Triple = tuple[int, int, int]  # depth, height, width
Extent = tuple[int, int, int, int]  # images, depth, height, width

# What is computed. For output o, tap k and source cell i along one axis:
#   convolution       dst[o] += src[o * stride - pad_l + k * dilation] * weights[k]
#   deconvolution     dst[i * stride - pad_l + k * dilation] += src[i] * weights[k]
#   matmul            a 1x1 convolution in which each image has weights of its own
#   weights_gradient  weights[k] += src[o * stride - pad_l + k * dilation] * dst[o]
Kind = Literal["convolution", "deconvolution", "matmul", "weights_gradient"]


class Layout(enum.Enum):
    """The dense layouts that executors read and write."""

    CHANNELS_LAST = "channels-last"
    CHANNELS_FIRST = "channels-first"


@attrs.frozen
class Usage:
    """What the array functions know beyond the descriptor."""

    one_call: bool = False  # the primitive serves a `conv` call, not a plan
    irregular_src: bool = False  # sliced, broadcast or of another type: it must be copied
    irregular_dst: bool = False  # a matmul's batch axes are not stored in its working order


@attrs.frozen
class Tensor:
    """The source or the destination."""

    dtype: str
    tag: str
    layout: Layout | None  # what the tag says; None for blocked and unusual tags
    dense_as: frozenset[Layout]  # both, where one channel or one pixel makes them the same


@attrs.frozen(kw_only=True, cache_hash=True)
class Problem:
    """An operation with three spatial axes, one-based dilation and channels per group."""

    kind: Kind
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
    pad_r: Triple  # negative only in a deconvolution: `out_size` leaves out the unused cells
    padding_mode: str
    src: Tensor
    dst: Tensor
    weights: MemoryDesc
    weights_zero_points: tuple[int, ...]  # none, one, or one for each output channel
    has_src_zero_point: bool  # then it follows the steps' operands, as one f32
    has_bias: bool  # that joins the sums; one that comes after a scale is a step
    steps: tuple[Step, ...]
    step_parameters: tuple[tuple[float, float], ...]
    prop_kind: str
    algorithm: str
    fpmath: str
    one_call: bool
    packs_each_call: bool
    phase_strides: Triple | None = None  # of the deconvolution that this convolution is a part of

    @functools.cached_property
    def transposed(self) -> bool:
        return self.kind == "deconvolution"

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether the sums are exact integers, of (src - zero point) * (weights - zero point)."""
        both = self.src.dtype in BYTE_RANGES and self.weights.dtype in BYTE_RANGES
        return both and self.kind != "weights_gradient"

    @functools.cached_property
    def weights_range(self) -> tuple[int, int]:
        """Of integer weights, less their zero points."""
        (low, high), points = integer_range(self.weights.dtype), self.weights_zero_points or (0,)
        return low - max(points), high - min(points)

    @functools.cached_property
    def product_bound(self) -> int:
        """No integer product is larger, whatever the source's zero point."""
        low, high = integer_range(self.src.dtype)
        value = high - low if self.has_src_zero_point else max(-low, high)
        return value * max(map(abs, self.weights_range))

    @functools.cached_property
    def sum_bound(self) -> int:
        return self.product_bound * self.terms

    @functools.cached_property
    def terms(self) -> int:
        """Of one output's sum, at most."""
        taps = self.taps
        if self.transposed:  # an output meets only some of the taps
            axes = zip(self.kernel, self.strides, self.dilation, strict=True)
            taps = math.prod(ceil_div(k, s // math.gcd(s, d)) for k, s, d in axes)
        return self.ic * taps

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        """The type that holds the sums: for integers, the narrowest that does so exactly."""
        if self.is_integer:
            return F32 if self.sum_bound <= F32_EXACT else F64
        if not (self.src.dtype in FLOATS or self.weights.dtype in FLOATS or self.reads_only):
            return F64 if self.sum_bound <= F64_EXACT else S64
        read = (self.src.dtype, self.dst.dtype if self.reads_only else self.weights.dtype)
        return arithmetic_for(read, (self.weights.dtype, self.dst.dtype))

    @functools.cached_property
    def step_dtype(self) -> str:
        """Of the post-ops' values, and of their scalar and per-channel operands."""
        if self.is_integer:
            return "f32"
        return "f64" if self.arithmetic is S64 else self.arithmetic.name

    @functools.cached_property
    def bias_dtype(self) -> str:
        return "s32" if self.is_integer else self.arithmetic.name

    @functools.cached_property
    def operand_steps(self) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step.has_operand)

    @functools.cached_property
    def reads_only(self) -> bool:
        """Whether dst is an input, and the result is added to the buffer of packed weights."""
        return self.kind == "weights_gradient"

    @functools.cached_property
    def reads_dst(self) -> bool:
        return self.reads_only or any(step.source == "dst" for step in self.steps)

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
        source = self.src_elements * itemsize(self.src.dtype)
        return source + self.dst_elements * itemsize(self.dst.dtype)

    @functools.cached_property
    def weights_shape(self) -> tuple[int, ...]:
        """(g, oc, ic, kd, kh, kw). A matmul has its images in place of the groups."""
        count = max(self.batch, 1) if self.kind == "matmul" else self.groups
        return (count, self.oc, self.ic, *self.kernel)

    @functools.cached_property
    def weights_elements(self) -> int:
        return math.prod(self.weights_shape)

    @functools.cached_property
    def flops(self) -> int:
        """Operations of the direct algorithm."""
        pixels = self.batch * math.prod(self.in_size) if self.transposed else self.pixels
        return 2 * pixels * self.out_channels * self.ic * self.taps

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

    def span(self, axis: int) -> int:
        """Of the dilated kernel."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def window(self, axis: int, start: int, count: int) -> range:
        """The source cells that `count` outputs from `start` read. It may reach into padding."""
        stride, pad, span = self.strides[axis], self.pad_l[axis], self.span(axis)
        if self.transposed:
            first = ceil_div(start + pad - span + 1, stride)
            return range(first, max(first, (start + count - 1 + pad) // stride + 1))
        return range(start * stride - pad, (start + count - 1) * stride - pad + span)

    def window_extent(self, extent: Extent) -> Extent:
        """The source box, padding included, that an output box of this size reads, at most."""
        depth, height, width = (
            min(self.in_size[a], (n + self.span(a) - 2) // self.strides[a] + 1)
            if self.transposed
            else len(self.window(a, 0, n))
            for a, n in enumerate(extent[1:])
        )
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
        pad_l = [c.start - w.start if c else len(w) for w, c in pairs]
        if self.transposed:
            pad_l = [
                self.pad_l[a] + start[a + 1] - c.start * self.strides[a]
                for a, c in enumerate(cells)
            ]
        return tuple(cells), attrs.evolve(
            self,
            batch=extent[0],
            out_size=extent[1:],
            in_size=cast(Triple, tuple(map(len, cells))),
            pad_l=cast(Triple, tuple(pad_l)),
            pad_r=cast(Triple, tuple(w.stop - c.stop if c else 0 for w, c in pairs)),
            padding_mode="zeros",
        )
