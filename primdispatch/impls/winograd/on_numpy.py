"""Winograd as three BLAS calls: each two-sided transform is one product with a Kronecker matrix."""

import functools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from primdispatch.backends.numpy import gemm
from primdispatch.backends.numpy.blas import blas_threads
from primdispatch.backends.numpy.buffers import array_of, shaped
from primdispatch.backends.numpy.calls import copy_call
from primdispatch.backends.numpy.direct import direct_sums
from primdispatch.backends.numpy.executor import Band, NumpyExecutor
from primdispatch.backends.numpy.guards import is_whole, sums_at, window_max
from primdispatch.backends.numpy.packing import flush_subnormals
from primdispatch.backends.numpy.windows import copy_runs, padded, sliding
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Layout
from primdispatch.core.program import Call
from primdispatch.core.strides import Shape
from primdispatch.core.view import View
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.impls.winograd.limits import HEADER_VALUES, Limits
from primdispatch.impls.winograd.transforms import transforms
from primdispatch.ops.convolution.problem import Convolution

# Multiplied by this, a product overflows before any output that is made from it does.
_ALARM = 4096
_SPARSE = 4  # gathering the windows of more than one output in so many is slower than summing all


@functools.cache
def _kronecker(tile: int, dtype: str) -> tuple[Array, ...]:
    """For the source, the weights and the products.

    The last has one more column, which adds the bias, and one more row, which is finite only
    where all of a tile's products are.
    """
    t = transforms(tile)
    back = np.pad(np.kron(t.sums, t.sums), ((0, 1), (0, 1)), constant_values=((0, _ALARM), (0, 1)))
    matrices = (np.kron(t.source, t.source), np.kron(t.weights, t.weights), back)
    return tuple(matrix.astype(NUMPY_DTYPES[dtype]) for matrix in matrices)


@attrs.frozen
class _Packing:
    """The nine taps as (ic, oc) matrices, then one such matrix, in panels, for each position.

    `Limits` follow.
    """

    tile: int
    ic: int
    oc: int
    dtype: str
    width: int

    @property
    def shape(self) -> Shape:
        return (1, self.oc, self.ic, 1, 3, 3)

    @property
    def size(self) -> int:
        return (9 + (self.tile + 2) ** 2) * self.ic * self.oc + HEADER_VALUES

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        packed[-HEADER_VALUES:][:3] = Limits.of(weights, packed.dtype)
        matrices = packed[:-HEADER_VALUES].reshape(-1, self.ic * self.oc)
        taps = matrices[:9].reshape(9, self.ic, self.oc)
        taps[...] = weights.reshape(self.oc, self.ic, 9).T
        flush_subnormals(taps.reshape(-1), self.dtype)
        panels = taps.reshape(9, self.ic, -1, self.width).swapaxes(1, 2).reshape(9, -1)
        with blas_threads(1):  # its threads would go on spinning beside ours
            np.matmul(_kronecker(self.tile, self.dtype)[1], panels, out=matrices[9:])


@attrs.frozen(kw_only=True)
class _Executor(NumpyExecutor):
    tile: int
    product: gemm.GroupedProduct

    def grid(self, extent: Shape) -> tuple[int, int, int]:
        return (extent[0], ceil_div(extent[2], self.tile), ceil_div(extent[3], self.tile))

    def buffers(self, p: Convolution, extent: Shape) -> list[Shape]:
        images, rows, columns = self.grid(extent)
        source = (images, 1, rows * self.tile + 2, columns * self.tile + 2, p.ic)
        stage = (((self.tile + 2) ** 2 + 1) * images * rows * columns * max(p.ic, p.oc),)
        return [source, stage, stage, gemm.spare_shape(stage[0], p.ic)]

    def temporary_bytes(self, p: Convolution, extent: Shape) -> int:
        return math.prod(extent) * (p.ic + p.oc) * p.arithmetic.itemsize  # for `direct_sums`

    def multiply(self, p: Convolution, band: Band, buffers: list[View]) -> Iterator[Call]:
        src, weights, bias, sums = band
        source, ping, pong, spare = buffers
        tile, side, grid = self.tile, self.tile + 2, self.grid(p.extent)
        positions, count = side**2, math.prod(grid)
        matrices = weights[:-HEADER_VALUES].reshape(-1, p.ic, p.oc)
        to_products, _, to_outputs = _kronecker(tile, p.arithmetic.name)

        yield from padded(source, src, p)
        image, _, row, column, channel = source.strides
        strides = (row, column, image, row * tile, column * tile, channel)
        tiles = shaped(ping, (side, side, *grid, p.ic))
        yield copy_runs(tiles, source.strided(tiles.shape, strides))
        spread = shaped(pong, (positions, count, p.ic))
        yield np.matmul, to_products, tiles.reshape(positions, -1), spread.reshape(positions, -1)

        products = shaped(ping, (positions + 1, count, p.oc))
        panels = matrices[9:].reshape(positions, -1, p.ic, self.product.width)
        yield from gemm.product(spread, panels, products[:-1], self.product.limit, spare)
        yield np.ndarray.__setitem__, products[-1], ..., 0 if bias is None else bias
        outputs = shaped(pong, (tile**2 + 1, count * p.oc))
        yield np.matmul, to_outputs, products.reshape(positions + 1, -1), outputs

        # Tiles that reach past the bottom or right edge make a detour through a buffer.
        tiles = outputs[:-1].reshape(tile, tile, *grid, p.oc).transpose(2, 3, 0, 4, 1, 5)
        shape = (grid[0], 1, grid[1] * tile, grid[2] * tile, p.oc)
        whole = sums if shape == sums.shape else shaped(ping, shape)
        yield copy_runs(whole.reshape(*tiles.shape), tiles)
        if whole is not sums:
            yield copy_call(sums, whole[:, :, : sums.shape[2], : sums.shape[3]])
        taps = matrices[:9].reshape(1, 1, 3, 3, p.ic, p.oc).transpose(0, 5, 4, 1, 2, 3)
        limits = weights[-HEADER_VALUES:][:3]
        yield self._mend, p, limits, outputs[-1], source, src, taps, bias, sums, ping

    def _mend(
        self,
        p: Convolution,
        stored_limits: Array,
        alarms: Array,
        source: Array,
        src: Array,
        taps: Array,
        bias: Array | None,
        sums: Array,
        spare: Array,
    ) -> None:
        """Sum anew the outputs that the transforms cannot be trusted with."""
        limits, offsets = Limits(*stored_limits.tolist()), 0 if bias is None else bias
        is_finite = math.isfinite(np.vdot(alarms, alarms)) or np.isfinite(alarms).all()
        doubtful = self._doubtful(p, source, limits.ratio, spare)
        if not is_finite:  # a NaN or Inf spreads over whole tiles
            doubtful |= ~np.isfinite(sums).all(axis=-1)
        count = np.count_nonzero(doubtful)
        if count > p.pixels // _SPARSE or (limits.roundable >= 0 and is_whole(src)):
            direct_sums(p, src, taps, sums)
            sums += offsets
            return
        if limits.floor == 0 and not (src < 0).any():
            np.maximum(sums, offsets, out=sums)
        if count:
            outputs, windows = np.nonzero(doubtful), array_of(sliding(View.of(source), p))
            sums[outputs] = sums_at(windows, np.moveaxis(taps[0], 1, -1), outputs) + offsets

    def _doubtful(self, p: Convolution, source: Array, ratio: float, spare: Array) -> Array:
        """For each output, whether its tile is too loud for its window."""
        loudness = np.abs(source, out=shaped(spare, source.shape)).max(axis=-1)
        windows = window_max(loudness, p, p.out_size)
        if loudness.max() <= ratio * windows.min():
            return np.zeros(windows.shape, bool)
        tile, side = self.tile, self.tile + 2
        tiles = attrs.evolve(p, kernel=(1, side, side), strides=(1, tile, tile))
        peaks = window_max(loudness, tiles, (1, *self.grid(p.extent)[1:]))
        peaks = peaks.repeat(tile, axis=2).repeat(tile, axis=3)
        return np.asarray(peaks[..., : p.out_size[1], : p.out_size[2]] / ratio > windows)


def numpy_conf(p: Convolution, target: Target, tile: int) -> Conf:
    product = gemm.GroupedProduct.of(p, Layout.CHANNELS_LAST, target.threads)
    executor = _Executor(tile=tile, product=product, adds_bias=True)
    positions, count = (tile + 2) ** 2, math.prod(executor.grid(p.extent))
    work = gemm.blas_work(positions, count, p.ic, p.oc, target.threads)
    transform_flops = 4 * positions * count * (positions * p.ic + tile**2 * p.oc)
    copied = (
        2 * p.src_elements
        + gemm.copy_cost(positions * count * p.ic, p.ic)
        + gemm.copy_cost(p.dst_elements, p.oc)
        + positions * count * (p.ic + p.oc)
        + 3 * p.src_elements
    )
    return executor.conf(
        p,
        target,
        f"F({tile},3) with Kronecker transforms",
        _Packing(tile, p.ic, p.oc, p.arithmetic.name, product.width),
        gemm.with_copies(attrs.evolve(work, flops=work.flops + transform_flops), p, copied, 50),
        band_multiple=(1, tile, tile),
    )
