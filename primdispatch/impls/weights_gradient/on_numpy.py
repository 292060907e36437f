"""The gradient of the weights from sliding windows, through BLAS or `einsum`."""

import functools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from primdispatch.arrays import gemm
from primdispatch.arrays.blas import small_product_limit
from primdispatch.arrays.buffers import Shape, carve, carved_bytes
from primdispatch.arrays.executor import Permuted, permuted
from primdispatch.arrays.windows import numpy_copy, padded, sliding
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Call, Conf, Runner, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.desc.dtypes import Array
from primdispatch.impls.weights_gradient.totals import SUBTOTAL_PIXELS, totals

_BAND_BYTES = 8 << 20
_PRODUCT_PIXELS = 2 * SUBTOTAL_PIXELS
_PRODUCT_RESULTS = 1 << 18


@attrs.frozen
class _Executor:
    is_depthwise: bool

    def _buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        patches = (p.groups, *extent, *p.kernel, p.ic * (not self.is_depthwise))
        return [(*p.window_extent(extent), p.in_channels), (*extent, p.groups, p.oc), patches]

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        most = max(_PRODUCT_RESULTS, p.out_channels)
        product = p.weights_elements if self.is_depthwise else min(p.weights_elements, most)
        return carved_bytes(self._buffers(p, extent), p.arithmetic.itemsize) + 8 * product

    def build(self, p: Problem, threads: int) -> Runner:
        return functools.partial(self._run, p)

    def _run(
        self,
        p: Problem,
        src: Array,
        sums: Array,
        bias: Array | None,
        diff_dst: Array,
        operands: Sequence[Array],
        scratch: Array,
    ) -> Iterator[Call]:
        source, factors, patches = carve(scratch, self._buffers(p, p.extent), p.arithmetic.dtype)
        yield from padded(source, src, p)
        yield numpy_copy(factors, diff_dst.reshape(factors.shape))
        windows = sliding(source, p.out_size, p)
        if self.is_depthwise:
            yield _add_channelwise, sums.reshape(*p.kernel, p.groups, p.oc), windows, factors
            return
        windows = windows.reshape(*windows.shape[:-1], p.groups, p.ic)
        yield numpy_copy(patches, np.moveaxis(windows, -2, 0))
        columns = factors.reshape(p.pixels, p.groups, p.oc).swapaxes(0, 1)
        rows = patches.reshape(p.groups, p.pixels, -1).mT
        yield _add_products, sums.reshape(p.groups, -1, p.oc), rows, columns


def _add_channelwise(sums: Array, windows: Array, factors: Array) -> None:
    sums += np.einsum("ndhwzyxg,ndhwgo->zyxgo", windows, factors, dtype=np.float64)


def _add_products(sums: Array, rows: Array, columns: Array) -> None:
    height = max(1, _PRODUCT_RESULTS // sums[:, 0].size)
    for top in range(0, sums.shape[1], height):
        part = slice(top, top + height)
        for at in range(0, rows.shape[2], _PRODUCT_PIXELS):
            pixels = slice(at, at + _PRODUCT_PIXELS)
            sums[:, part] += rows[:, part, pixels] @ columns[:, pixels]


def _conf(
    p: Problem, target: Target, summary: str, executor: _Executor, packing: Permuted, work: Work
) -> Conf:
    uses_blas_threads = not small_product_limit(target.threads)
    return Conf(
        summary=summary,
        executor=executor,
        packing=packing,
        packing_work=Work(calls=0),
        work=work if uses_blas_threads else attrs.evolve(work, threads=1),
        src_layout=None,
        dst_layout=None,
        takes_views=True,
        blas_threads=uses_blas_threads,
        band_bytes=max(_BAND_BYTES, 2 * executor.scratch_bytes(p, (1, 1, 1, 1), 1)),
    )


def depthwise_conf(p: Problem, target: Target) -> Conf:
    work = Work(numpy_bytes=2 * p.data_bytes + 16 * p.dst_elements * p.taps, calls=20)
    packing = attrs.evolve(permuted(p, "dhwgoi"), dtype="f64")
    return _conf(p, target, "einsum over sliding windows", _Executor(True), packing, work)


def gemm_conf(p: Problem, target: Target) -> Conf:
    depth, products = p.ic * p.taps, ceil_div(p.pixels, _PRODUCT_PIXELS)
    work = gemm.blas_work(
        p.groups * products, depth, min(p.pixels, _PRODUCT_PIXELS), p.oc, target.threads
    )
    copied = 2 * (p.src_elements + p.dst_elements) + 3 * products * p.weights_elements
    copied += math.ceil(gemm.copy_cost(p.pixels * p.groups * depth, p.ic))
    work = gemm.with_copies(work, p, copied, calls=20 + 4 * products)
    summary = f"patches of {depth} values, then BLAS"
    return _conf(p, target, summary, _Executor(False), totals(p, "gdhwio"), work)
