"""Convolution as a product of spectra, in overlapping blocks (overlap-save), on `scipy.fft`.

The cost per output grows with the logarithm of the kernel instead of its size, so it wins for large
kernels in 1-D to 3-D.
"""

import itertools
import math
from collections.abc import Iterator
from typing import cast

import attrs
import numpy as np

from primdispatch.arrays import gemm
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.direct import direct_sums
from primdispatch.arrays.executor import Band, NumpyExecutor, flush_subnormals, weights_shape
from primdispatch.arrays.windows import padded
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Algorithm, Call, Conf, Target
from primdispatch.core.problem import Extent, Problem, Triple
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array

_MAX_SPECTRA_BYTES = 1 << 30
_FEW_PRODUCTS = 64  # up to this many channel pairs a group, element-wise products beat BLAS
_MIN_TAPS = 16
# Lengths that the FFT is quick at.
_LENGTHS = sorted(odd << bits for odd in (1, 3, 5, 9) for bits in range(44))


def _axes(lengths: Triple, first: int) -> tuple[tuple[int, ...], list[int]]:
    """The axes to transform, of three that start at `first`, and their lengths."""
    axes = [axis for axis in range(3) if lengths[axis] > 1 or axis == 2]
    return tuple(first + axis for axis in axes), [lengths[axis] for axis in axes]


def _frequencies(lengths: Triple) -> int:
    return lengths[0] * lengths[1] * (lengths[2] // 2 + 1)


@attrs.frozen
class _Packing:
    """The conjugate spectra, then the plain weights for blocks that must be recomputed."""

    shape: Shape
    dtype: str
    lengths: Triple
    dilation: Triple

    @property
    def by_frequency(self) -> bool:
        """Spectra are [group][frequency][ic][oc] if so, else [group][ic][oc][frequency]."""
        return self.shape[2] > 1 and self.shape[1] * self.shape[2] > _FEW_PRODUCTS

    @property
    def size(self) -> int:
        return 2 * _frequencies(self.lengths) * math.prod(self.shape[:3]) + math.prod(self.shape)

    def parts(self, packed: Array) -> tuple[Array, Array]:
        """Spectra indexed [group][ic][oc][frequency], and plain weights."""
        groups, oc, ic = self.shape[:3]
        split = self.size - math.prod(self.shape)
        spectra = packed[:split].view(np.result_type(NUMPY_DTYPES[self.dtype], np.complex64))
        if self.by_frequency:
            spectra = spectra.reshape(groups, -1, ic, oc).transpose(0, 2, 3, 1)
        return spectra.reshape(groups, ic, oc, -1), packed[split:].reshape(self.shape)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        import scipy.fft

        spectra, plain = self.parts(packed)
        np.copyto(plain, weights, casting="unsafe")
        flush_subnormals(plain.reshape(-1), self.dtype)
        groups, oc, ic, *kernel = self.shape
        taps = (slice(0, n * step, step) for n, step in zip(kernel, self.dilation, strict=True))
        spread = np.zeros((groups, oc, *self.lengths), plain.dtype)
        placed = spread[:, :, *taps]
        for channel in range(ic):
            placed[...] = plain[:, :, channel]
            spectrum = scipy.fft.rfftn(spread, axes=_axes(self.lengths, 2)[0], workers=threads)
            np.conjugate(spectrum.reshape(groups, oc, -1), out=spectra[:, channel])


@attrs.frozen(kw_only=True)
class _Executor(NumpyExecutor):
    packing: _Packing
    outputs: Triple  # of one block

    def grid(self, extent: Extent) -> Triple:
        return cast(Triple, tuple(map(ceil_div, extent[1:], self.outputs)))

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        axes = zip(self.grid(extent), self.outputs, p.strides, self.packing.lengths, strict=True)
        sizes = ((blocks - 1) * outputs * stride + length for blocks, outputs, stride, length in axes)
        return [(extent[0], p.in_channels, *sizes)]

    def temporary_bytes(self, p: Problem, extent: Extent) -> int:
        values = extent[0] * math.prod(self.grid(extent)) * 2 * _frequencies(self.packing.lengths)
        return values * (2 * p.in_channels + 3 * p.out_channels) * p.arithmetic.itemsize

    def multiply(
        self, p: Problem, band: Band, buffers: list[Array]
    ) -> Iterator[Call]:
        yield from padded(buffers[0].transpose(0, 2, 3, 4, 1), band.src, p)
        yield self._convolve, p, buffers[0], band.src, band.weights, band.sums

    def _convolve(self, p: Problem, source: Array, src: Array, weights: Array, sums: Array) -> None:
        import scipy.fft

        grid, lengths = self.grid(p.extent), self.packing.lengths
        image, channel, *steps = source.strides
        hops = (math.prod(axis) for axis in zip(steps, self.outputs, p.strides, strict=True))
        blocks = np.lib.stride_tricks.as_strided(
            source, (p.in_channels, p.batch, *grid, *lengths), (channel, image, *hops, *steps)
        )
        axes, sizes = _axes(lengths, 5)
        spectra, plain = self.packing.parts(weights)
        signal = scipy.fft.rfftn(blocks, axes=axes)
        mixed = self._mix(signal.reshape(p.groups, p.ic, -1, _frequencies(lengths)), spectra)
        mixed = mixed.reshape(p.out_channels, *signal.shape[1:])
        result = scipy.fft.irfftn(mixed, sizes, axes=axes, overwrite_x=True)
        # A NaN or Inf anywhere in a block reaches its zero frequency, and all of its outputs.
        spoilt = ~np.isfinite(result.sum(axis=(0, 5, 6, 7)))

        for index in itertools.product(*map(range, grid)):
            start = [at * size for at, size in zip(index, self.outputs, strict=True)]
            box = sums[:, *(slice(at, at + n) for at, n in zip(start, self.outputs, strict=True))]
            kept = (slice(0, n * s, s) for n, s in zip(box.shape[1:4], p.strides, strict=True))
            np.copyto(box, result[:, :, *index, *kept].transpose(1, 2, 3, 4, 0))
            for n in np.flatnonzero(spoilt[:, *index]).tolist():
                cells, block = p.cut(cast(Extent, (n, *start)), cast(Extent, (1, *box.shape[1:4])))
                window = src[n : n + 1, *(slice(axis.start, axis.stop) for axis in cells)]
                direct_sums(block, window, plain, box[n : n + 1])

    def _mix(self, signal: Array, spectra: Array) -> Array:
        """[group][ic][block][frequency] to [group][oc][block][frequency]."""
        if self.packing.by_frequency:
            rows = np.ascontiguousarray(signal.transpose(0, 3, 2, 1))
            product: Array = rows @ spectra.transpose(0, 3, 1, 2)
            return np.ascontiguousarray(product.transpose(0, 3, 2, 1))
        total: Array = signal[:, 0, None] * spectra[:, 0, :, None]
        term = np.empty_like(total) if signal.shape[1] > 1 else total
        for channel in range(1, signal.shape[1]):
            total += np.multiply(signal[:, channel, None], spectra[:, channel, :, None], out=term)
        return total


def _conf(p: Problem, target: Target, growth: int) -> Conf:
    """Blocks are at most `growth` times the kernel's span, and cut each axis evenly."""
    lengths, outputs = [], []
    for axis, size in enumerate(p.out_size):
        span, stride = len(p.window(axis, 0, 1)), p.strides[axis]
        longest = 1 if span == 1 and axis < 2 else max(growth * span, 64)
        count = ceil_div(size, ceil_div(size, (longest - span) // stride + 1))
        lengths.append(next(n for n in _LENGTHS if n >= len(p.window(axis, 0, count))))
        outputs.append((lengths[-1] - span) // stride + 1)
    block, per_block = cast(Triple, tuple(lengths)), cast(Triple, tuple(outputs))
    packing = _Packing(weights_shape(p), p.arithmetic.name, block, p.dilation)
    executor = _Executor(gemm.native_layout(p), packing=packing, outputs=per_block)

    grid = math.prod(executor.grid(p.extent))
    points, frequencies = math.prod(block), _frequencies(block)
    pairs, channels = p.in_channels * p.oc, p.in_channels + p.out_channels
    per_transform = points * (10 + math.log2(points)) * 18
    if packing.by_frequency:
        mixing = gemm.blas_work(p.groups * frequencies, 2 * p.batch * grid, 2 * p.ic, p.oc, 1)
        mixed = 12 * p.batch * grid * frequencies * channels + 2 * frequencies * pairs
    else:
        mixing, mixed = Work(), 5 * p.batch * grid * frequencies * pairs
    work = Work(
        flops=p.batch * grid * channels * per_transform + mixing.flops,
    )
    copied = 4 * (p.src_elements + p.dst_elements) + p.batch * grid * points * p.out_channels + mixed
    conf = executor.conf(
        p,
        target,
        f"overlap-save in blocks of {'x'.join(map(str, p.spatial(block)))}",
        packing,
        gemm.with_copies(work, p, copied, calls=80 + 8 * grid),
        band_multiple=per_block,
    )
    transforms = Work(flops=pairs * per_transform, numpy_bytes=12 * packing.size, calls=20 * p.ic)
    return attrs.evolve(conf, packing_work=transforms)


def _refusals(p: Problem) -> Iterator[Reason]:
    if p.taps < _MIN_TAPS:
        message = f"the kernel has {p.taps} tap{'s' * (p.taps > 1)}, want at least {_MIN_TAPS}"
        yield unsupported("kernel", p.taps, _MIN_TAPS, message=message)


def init_conf(p: Problem, target: Target) -> Conf | Refusal:
    if reasons := tuple(_refusals(p)):
        return reasons
    confs = [_conf(p, target, growth) for growth in (2, 4, 8, 16)]
    spectra = [conf.packing.size * p.arithmetic.itemsize for conf in confs]
    if spectra[0] > _MAX_SPECTRA_BYTES:
        message = f"the weights' spectra would take {spectra[0] >> 20:,} MiB, the limit is 1,024"
        return (unsupported("spectra", spectra[0], _MAX_SPECTRA_BYTES, message=message),)
    fitting = [
        conf
        for conf, nbytes in zip(confs, spectra, strict=True)
        if nbytes <= _MAX_SPECTRA_BYTES
        and conf.executor.scratch_bytes(p, (1, 1, 1, 1), 1) <= target.max_scratch // 2
    ]
    return min(fitting or confs[:1], key=lambda conf: conf.seconds(p, None))


ALGORITHM = Algorithm("fft", ("scipy",), init_conf, kind="fft")
