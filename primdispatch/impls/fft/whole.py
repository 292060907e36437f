"""A filter as one real transform of each whole image, for kernels that are nearly as large.

Blocks would then be mostly halo. Here the zeros beyond one end of an axis also serve as those
before the other, and lines that hold nothing but zeros or unwanted outputs are not transformed.
"""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

import attrs
import numpy as np

from primdispatch.backends.numpy import filtering
from primdispatch.backends.numpy.guards import facts_of, is_whole, largest_norm, window_max
from primdispatch.backends.numpy.packing import flush_subnormals
from primdispatch.core.cost import Work
from primdispatch.core.strides import Shape
from primdispatch.desc.dtypes import Array
from primdispatch.impls.fft.careful import ARRAYS_ALIVE, Careful
from primdispatch.impls.fft.spectra import Spectra, Weights, noise
from primdispatch.ops.convolution.problem import Convolution
from primdispatch.ops.filters.base import CONSTANT
from primdispatch.ops.filters.problem import Filter
from primdispatch.ops.window import triple

_ODD_PARTS = (1, 3, 5, 9, 15, 25, 27, 45, 75, 125, 135)
_LENGTHS = sorted(odd << bits for odd in _ODD_PARTS for bits in range(64))
# Bytes that NumPy moves in the time of a point's share of a transform, for each byte of its type
# and each doubling of the points; and the passes over the cells. Measured on Zen 3.
_BYTES_PER_LEVEL, _PASSES = 0.7, 14
_CACHED_LINE, _OUT_OF_CACHE = 1 << 17, 1.6  # points; and how much slower a longer line is
_CALLS = 120


class Axis(NamedTuple):
    cells: range  # of the source and its borders, less the zeros at either end
    zeros: int  # that were left out before those
    kept: slice  # the outputs, in the circular convolution
    length: int


def axes_of(p: Filter) -> list[Axis]:
    axes = []
    for window, size in zip(p.windows, p.in_size, strict=True):
        cells = window.cells
        if window.mode == CONSTANT and not p.cval:
            cells = range(max(cells.start, 0), min(cells.stop, size))
        zeros = cells.start - window.cells.start
        first = window.taps - 1 - zeros
        needed = max(first + window.outputs, len(cells) + zeros, window.taps)
        length = _LENGTHS[bisect.bisect_left(_LENGTHS, needed)] if window.taps > 1 else 1
        axes.append(Axis(cells, zeros, slice(first, first + window.outputs), length))
    return axes


def _points(p: Filter) -> int:
    """Of one channel of an image."""
    return math.prod(max(axis.length, len(axis.cells)) for axis in axes_of(p))


def work(p: Filter, itemsize: int, threads: int) -> Work:
    images, points = p.batch * p.channels, _points(p)
    transforms = 2 * images + (p.batch if p.has_many_kernels else 1) * 0.7
    levels = math.log2(math.prod(axis.length for axis in axes_of(p)))
    # A single line cannot be shared.
    longest = max(axis.length for axis in axes_of(p))
    lines = images * points // longest
    levels *= _OUT_OF_CACHE if longest > _CACHED_LINE else 1
    shared = transforms * points * levels * _BYTES_PER_LEVEL / min(threads, lines) ** 0.75
    return Work(numpy_bytes=itemsize * (shared + _PASSES * images * points), calls=_CALLS)


def temporary_bytes(p: Filter, extent: Shape, itemsize: int) -> int:
    """Transforms of the whole band, or careful ones of one image with its zeros."""
    band = p.shifted((0,) * len(extent), extent)
    cells = math.prod(p.source_extent(extent)[1:])
    points = max(_points(band), cells if extent[1:] != p.extent[1:] else 0)
    return itemsize * (6 * extent[0] * p.channels * points + ARRAYS_ALIVE * cells)


@attrs.frozen
class _Transforms:
    axes: list[Axis]
    workers: int

    @property
    def _transformed(self) -> list[int]:
        """The axes, counted from the end, with that of the real transform first."""
        return [at for at in (-1, -2, -3) if self.axes[at].length > 1]

    def spectrum(self, values: Array) -> Array:
        import scipy.fft

        for at in self._transformed:
            transform = scipy.fft.fft if values.dtype.kind == "c" else scipy.fft.rfft
            values = transform(values, self.axes[at].length, at, workers=self.workers)
        return values

    def correlated(self, data: Array, kernels: Array) -> Array:
        import scipy.fft

        values = self.spectrum(data)
        values *= self.spectrum(kernels[..., ::-1, ::-1, ::-1])
        real, *others = self._transformed
        for at in (*reversed(others), real):
            transform, axis = scipy.fft.irfft if at == real else scipy.fft.ifft, self.axes[at]
            values = transform(values, axis.length, at, overwrite_x=True, workers=self.workers)
            values = values.swapaxes(0, at)[axis.kept].swapaxes(0, at)
        return values

    def inside(self, cells: Array) -> Array:
        """The part of cells that lies between the zeros."""
        depth, height, width = (slice(a.zeros, a.zeros + len(a.cells)) for a in self.axes)
        return cells[..., depth, height, width]


@attrs.frozen
class _CarefulImage(Careful):
    transforms: _Transforms

    def _transformed(self, cells: Array) -> Array:
        kernel = self.weights.plain[self.group].astype(cells.dtype)
        return self.transforms.correlated(self.transforms.inside(cells), kernel)


def sums(p: Filter, band: Convolution, workers: int, src: Array, given: Array) -> Array:
    """As (n, c, d, h, w). `band` gives the geometry, and `given` has a kernel in each row."""
    axes, dtype = axes_of(p), band.arithmetic.dtype
    transforms = _Transforms(axes, workers)
    data = np.empty((p.batch, p.channels, *(len(axis.cells) for axis in axes)), dtype)
    borders = filtering.Borders([a.cells for a in axes], p.in_size, [w.mode for w in p.windows])
    borders.copy(np.moveaxis(data, 1, -1), src, p.cval)
    plain = given.astype(dtype).reshape(-1, 1, 1, *p.kernel)
    flush_subnormals(plain.reshape(-1), band.arithmetic.name)
    weights = Weights(plain[:0], plain, largest_norm(plain), *facts_of(plain))
    packing = Spectra(plain.shape, band.arithmetic.name, triple(a.length for a in axes), (1, 1, 1))

    def with_zeros(values: Array) -> Array:
        cells = np.zeros((*values.shape[:-3], *band.in_size), values.dtype)
        transforms.inside(cells)[...] = values
        return cells

    def reached(marks: Array) -> Array:
        return window_max(with_zeros(marks), band, band.out_size)

    results, sizes = transforms.correlated(data, plain[:, 0]), np.abs(data)
    peaks, gain = sizes.max(axis=(2, 3, 4), keepdims=True), max(weights.norm, 1)
    is_sound = peaks <= float(np.finfo(dtype).max) / (4 * packing.points * gain)
    if weights.are_whole and is_whole(data):
        is_sound &= peaks <= 0.5 / (noise(packing.dtype, 1) * gain)
        np.add(np.rint(results, out=results), 0, out=results)  # no -0
    else:
        if weights.are_non_negative:
            np.maximum(results, 0, out=results, where=data.min(axis=(2, 3, 4), keepdims=True) >= 0)
        if not (is_served := reached(sizes >= peaks / packing.ratio)).all():
            is_empty = ~reached(sizes > 0)
            results[is_empty] = 0
            is_sound &= (is_served | is_empty).all(axis=(2, 3, 4), keepdims=True)
    for image, channel, *_ in np.argwhere(~is_sound).tolist():
        kernel = image if p.has_many_kernels else 0
        careful = _CarefulImage(band, packing, band.out_size, weights, kernel, transforms)
        results[image, channel] = careful.convolve(with_zeros(data[image, channel, None, None]))[
            0, 0
        ]
    return results
