"""Winograd as three BLAS calls: each two-sided transform is one product with a Kronecker matrix."""

import functools
import math

import attrs
import numpy as np

from primdispatch.arrays import gemm
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.direct import direct_sums
from primdispatch.arrays.executor import NumpyExecutor, flush_subnormals
from primdispatch.arrays.windows import padded
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.impls.winograd.transforms import transforms


@functools.cache
def _kronecker(tile: int, dtype: str) -> tuple[Array, ...]:
    t = transforms(tile)
    return tuple(np.kron(m, m).astype(NUMPY_DTYPES[dtype]) for m in (t.source, t.weights, t.sums))


@attrs.frozen
class _Packing:
    """The nine taps as (ic, oc) matrices, then one such matrix for each tile position."""

    tile: int
    ic: int
    oc: int
    dtype: str

    @property
    def shape(self) -> Shape:
        return (1, self.oc, self.ic, 1, 3, 3)

    @property
    def size(self) -> int:
        return (9 + (self.tile + 2) ** 2) * self.ic * self.oc

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        matrices = packed.reshape(-1, self.ic * self.oc)
        taps = matrices[:9].reshape(3, 3, self.ic, self.oc)
        np.copyto(taps, weights[0, :, :, 0].transpose(2, 3, 1, 0), casting="unsafe")
        flush_subnormals(taps.reshape(-1), self.dtype)
        np.matmul(_kronecker(self.tile, self.dtype)[1], matrices[:9], out=matrices[9:])


@attrs.frozen(kw_only=True)
class _Executor(NumpyExecutor):
    tile: int

    def grid(self, extent: Extent) -> tuple[int, int, int]:
        return (extent[0], ceil_div(extent[2], self.tile), ceil_div(extent[3], self.tile))

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        images, rows, columns = self.grid(extent)
        source = (images, 1, rows * self.tile + 2, columns * self.tile + 2, p.ic)
        stage = ((self.tile + 2) ** 2 * images * rows * columns * max(p.ic, p.oc),)
        return [source, stage, stage]

    def temporary_bytes(self, p: Problem, extent: Extent) -> int:
        return math.prod(extent) * (p.ic + p.oc) * p.arithmetic.itemsize  # for `direct_sums`

    def multiply(
        self, p: Problem, src: Array, weights: Array, sums: Array, buffers: list[Array]
    ) -> None:
        source, ping, pong = buffers
        tile, side, grid = self.tile, self.tile + 2, self.grid(p.extent)
        count, matrices = math.prod(grid), weights.reshape(-1, p.ic, p.oc)
        to_products, _, to_outputs = _kronecker(tile, p.arithmetic.name)

        def shaped(buffer: Array, *shape: int) -> Array:
            return buffer[: math.prod(shape)].reshape(shape)

        image, _, row, column, channel = padded(source, src, p).strides
        strides = (row, column, image, row * tile, column * tile, channel)
        tiles = shaped(ping, side, side, *grid, p.ic)
        np.copyto(tiles, np.ndarray(tiles.shape, source.dtype, source.data, 0, strides))
        spread = shaped(pong, side**2, count, p.ic)
        np.matmul(to_products, tiles.reshape(side**2, -1), out=spread.reshape(side**2, -1))
        products = np.matmul(spread, matrices[9:], out=shaped(ping, side**2, count, p.oc))
        outputs = shaped(pong, tile**2, count * p.oc)
        np.matmul(to_outputs, products.reshape(side**2, -1), out=outputs)

        # A NaN or Inf has spread over whole tiles, beyond the windows that hold it.
        if np.isfinite(np.vdot(outputs, outputs)) or np.isfinite(outputs).all():
            self._scatter(outputs.reshape(tile, tile, *grid, p.oc), sums[:, 0])
        else:
            taps = matrices[:9].reshape(1, 1, 3, 3, p.ic, p.oc).transpose(0, 5, 4, 1, 2, 3)
            direct_sums(p, src, taps, sums)

    def _scatter(self, outputs: Array, sums: Array) -> None:
        """Whole tiles go in one copy, and those cut by the bottom or right edge in three more."""

        def parts(size: int) -> list[tuple[slice, slice, int]]:
            whole, rest = divmod(size, self.tile)
            cut = whole * self.tile
            both = [
                (slice(cut), slice(whole), self.tile),
                (slice(cut, size), slice(whole, None), rest),
            ]
            return both[not whole : 1 + bool(rest)]

        for rows, tile_rows, height in parts(sums.shape[1]):
            for columns, tile_columns, width in parts(sums.shape[2]):
                part = outputs[:height, :width, :, tile_rows, tile_columns]
                part = part.transpose(2, 3, 0, 4, 1, 5)
                np.copyto(sums[:, rows, columns].reshape(part.shape), part)


def numpy_conf(p: Problem, target: Target, tile: int) -> Conf:
    executor = _Executor(tile=tile)
    positions, count = (tile + 2) ** 2, math.prod(executor.grid(p.extent))
    work = gemm.blas_work(positions, count, p.ic, p.oc, target.threads)
    transform_flops = 4 * positions * count * (positions * p.ic + tile**2 * p.oc)
    copied = (
        2 * p.src_elements
        + gemm.copy_cost(positions * count * p.ic, p.ic)
        + gemm.copy_cost(p.dst_elements, p.oc)
        + positions * count * (p.ic + p.oc)
    )
    return executor.conf(
        p,
        f"F({tile},3) with Kronecker transforms",
        _Packing(tile, p.ic, p.oc, p.arithmetic.name),
        gemm.with_copies(attrs.evolve(work, flops=work.flops + transform_flops), p, copied, 35),
        band_multiple=(1, tile, tile),
    )
