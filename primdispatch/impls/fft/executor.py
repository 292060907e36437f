"""The FFT executor and its packed weights.

The weights are real, so two neighbouring blocks travel as the real and imaginary parts of one.
That lets every transform run in place: fresh arrays would cost more in page faults than in sums.
"""

import math
from collections.abc import Iterator
from typing import cast

import attrs
import numpy as np

from primdispatch.arrays.buffers import Shape, shaped
from primdispatch.arrays.direct import direct_sums
from primdispatch.arrays.executor import Band, NumpyExecutor, flush_subnormals
from primdispatch.arrays.windows import padded
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Call
from primdispatch.core.problem import Extent, Problem, Triple
from primdispatch.desc.dtypes import Array

_FEW_PRODUCTS = 64  # up to this many channel pairs a group, element-wise products beat BLAS


def _complex(pairs: Array) -> Array:
    return pairs.view(np.complex64 if pairs.itemsize == 4 else np.complex128)


@attrs.frozen
class Spectra:
    """The weights' conjugate spectra, then the plain weights, to recompute blocks with."""

    shape: Shape
    dtype: str
    lengths: Triple
    dilation: Triple

    @property
    def points(self) -> int:
        return math.prod(self.lengths)

    @property
    def axes(self) -> list[int]:
        """Those of the last three that are transformed."""
        return [axis - 3 for axis, length in enumerate(self.lengths) if length > 1]

    @property
    def by_frequency(self) -> bool:
        """Spectra are [group][frequency][ic][oc] if so, else [group][ic][oc][frequency]."""
        return self.shape[2] > 1 and self.shape[1] * self.shape[2] > _FEW_PRODUCTS

    @property
    def size(self) -> int:
        return 2 * self.points * math.prod(self.shape[:3]) + math.prod(self.shape)

    def parts(self, packed: Array) -> tuple[Array, Array]:
        """Spectra indexed [group][ic][oc][frequency], and plain weights."""
        groups, oc, ic = self.shape[:3]
        split = self.size - math.prod(self.shape)
        spectra = _complex(packed[:split])
        if self.by_frequency:
            spectra = spectra.reshape(groups, -1, ic, oc).transpose(0, 2, 3, 1)
        return spectra.reshape(groups, ic, oc, -1), packed[split:].reshape(self.shape)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        import scipy.fft

        spectra, plain = self.parts(packed)
        plain[...] = weights
        flush_subnormals(plain.reshape(-1), self.dtype)
        groups, oc, ic, *kernel = self.shape
        taps = (slice(0, n * step, step) for n, step in zip(kernel, self.dilation, strict=True))
        spread = np.zeros((groups, oc, *self.lengths), plain.dtype)
        placed = spread[:, :, *taps]
        for channel in range(ic):
            placed[...] = plain[:, :, channel]
            # For real values, the inverse transform is the conjugate one, with its scaling.
            spectra[:, channel] = scipy.fft.ifftn(spread, axes=self.axes).reshape(groups, oc, -1)


@attrs.frozen(kw_only=True)
class Executor(NumpyExecutor):
    packing: Spectra
    outputs: Triple  # of one block

    def grid(self, extent: Extent) -> Triple:
        """Of pairs of blocks, which lie side by side along the width."""
        depth, height, width = map(ceil_div, extent[1:], self.outputs)
        return depth, height, ceil_div(width, 2)

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        grid = self.grid(extent)
        axes = zip(
            (*grid[:2], 2 * grid[2]), self.outputs, p.strides, self.packing.lengths, strict=True
        )
        sizes = ((count - 1) * outputs * stride + length for count, outputs, stride, length in axes)
        values = 2 * extent[0] * math.prod(grid) * self.packing.points
        spare = max(p.in_channels, p.out_channels) if self.packing.by_frequency else p.out_channels
        channels = (max(p.in_channels, p.out_channels), p.out_channels, spare * (p.ic > 1))
        return [(extent[0], p.in_channels, *sizes), *((count * values,) for count in channels)]

    def temporary_bytes(self, p: Problem, extent: Extent) -> int:
        for_direct_sums = 2 * math.prod(self.outputs) * (p.in_channels + p.out_channels)
        flags = 2 * extent[0] * math.prod((*self.grid(extent), *self.outputs)) * p.out_channels
        return max(for_direct_sums * p.arithmetic.itemsize, flags)

    def multiply(self, p: Problem, band: Band, buffers: list[Array]) -> Iterator[Call]:
        yield from padded(buffers[0].transpose(0, 2, 3, 4, 1), band.src, p)
        yield self._convolve, p, band.src, band.weights, band.sums, *buffers

    def _convolve(
        self, p: Problem, src: Array, weights: Array, sums: Array, source: Array, *flat: Array
    ) -> None:
        import scipy.fft

        grid, axes = self.grid(p.extent), self.packing.axes
        pairs = (p.batch, *grid, *self.packing.lengths)
        signal = shaped(_complex(flat[0]), (p.in_channels, *pairs))
        image, channel, *steps = source.strides
        hops = [math.prod(axis) for axis in zip(steps, self.outputs, p.strides, strict=True)]
        strides = (channel, image, *hops[:2], 2 * hops[2], *steps)
        signal.real = np.ndarray(signal.shape, source.dtype, source, 0, strides)
        signal.imag = np.ndarray(signal.shape, source.dtype, source, hops[2], strides)

        spectra, plain = self.packing.parts(weights)
        signal = scipy.fft.fftn(signal, axes=axes, overwrite_x=True, workers=1)
        mixed = self._mix(p, signal, spectra, *map(_complex, flat)).reshape(p.out_channels, *pairs)
        result = scipy.fft.ifftn(mixed, axes=axes, norm="forward", overwrite_x=True, workers=1)

        kept = result[
            ..., *(slice(0, n * s, s) for n, s in zip(self.outputs, p.strides, strict=True))
        ]
        kept = kept.transpose(0, 1, 2, 5, 3, 6, 4, 7)
        whole = shaped(flat[0], (*kept.shape[:-1], 2, self.outputs[2]))
        whole[..., 0, :], whole[..., 1, :] = kept.real, kept.imag
        planes = whole.reshape(
            *whole.shape[:2], grid[0] * self.outputs[0], grid[1] * self.outputs[1], -1
        )
        _copy_channels(sums, planes[:, :, *map(slice, p.out_size)])

        # A NaN or Inf anywhere in a pair of blocks spreads to all its outputs.
        if not math.isfinite(np.vdot(whole, whole)):
            spoilt = ~np.isfinite(whole).all(axis=(0, 3, 5, 7, 8))
            size = (1, *self.outputs[:2], 2 * self.outputs[2])
            for start in (np.argwhere(spoilt) * size).tolist():
                box = sums[*(slice(at, at + n) for at, n in zip(start, size, strict=True))]
                cells, part = p.cut(start, cast(Extent, box.shape[:4]))
                window = src[start[0], None, *(slice(axis.start, axis.stop) for axis in cells)]
                direct_sums(part, window, plain, box)

    def _mix(
        self, p: Problem, signal: Array, spectra: Array, reused: Array, total: Array, spare: Array
    ) -> Array:
        """Sum over the input channels, into [group][oc][pair][frequency]."""
        signal = signal.reshape(p.groups, p.ic, -1, self.packing.points)
        total = total.reshape(p.groups, p.oc, *signal.shape[2:])
        if self.packing.by_frequency:
            rows = shaped(spare, (p.groups, *signal.shape[:0:-1]))
            rows[...] = signal.transpose(0, 3, 2, 1)
            products = shaped(reused, (p.groups, *total.shape[:0:-1]))
            np.matmul(rows, spectra.transpose(0, 3, 1, 2), out=products)
            total[...] = products.transpose(0, 3, 2, 1)
            return total
        np.multiply(signal[:, 0, None], spectra[:, 0, :, None], out=total)
        for channel in range(1, p.ic):
            term = spare.reshape(total.shape)
            total += np.multiply(signal[:, channel, None], spectra[:, channel, :, None], out=term)
        return total


def _copy_channels(box: Array, planes: Array) -> None:
    """NumPy's inner loop follows the target, and a few channels make too short a loop."""
    if len(planes) > 8:
        box[...] = planes.transpose(1, 2, 3, 4, 0)
        return
    for channel, plane in enumerate(planes):
        box[..., channel] = plane
