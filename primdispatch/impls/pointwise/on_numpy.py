"""The 1x1 product through BLAS, straight on the caller's arrays where they are dense."""

import math
from collections.abc import Iterator

import attrs

from primdispatch.arrays import gemm
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import Band, NumpyExecutor
from primdispatch.arrays.windows import numpy_copy
from primdispatch.core.implementation import Call, Conf, Target
from primdispatch.core.problem import Extent, Layout, Problem
from primdispatch.desc.dtypes import Array


@attrs.frozen(kw_only=True)
class _Executor(NumpyExecutor):
    product: gemm.GroupedProduct
    copies: bool  # strides or cropping skip some pixels, so the rest are copied

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        spare = gemm.spare_shape(math.prod(extent) * p.out_channels, p.ic)
        return [self.data_shape(extent, p.in_channels * self.copies), spare]

    def multiply(self, p: Problem, band: Band, buffers: list[Array]) -> Iterator[Call]:
        rows = band.src
        if self.copies:
            cells = [slice(w.start, w.stop, s) for w, s in zip(p.windows, p.strides, strict=True)]
            rows = self.as_data(buffers[0])
            yield numpy_copy(rows, band.src[:, *cells])
        if self.layout is Layout.CHANNELS_FIRST:
            rows = rows.transpose(0, 4, 1, 2, 3).reshape(p.batch, p.groups, p.ic, -1)
        yield from self.product(p, rows, band.weights, band.sums, buffers[1])


def numpy_conf(p: Problem, target: Target) -> Conf:
    layout, copies = gemm.native_layout(p), p.out_size != p.in_size
    if layout is Layout.CHANNELS_LAST:
        run = p.in_channels
        work = gemm.blas_work(p.groups, p.pixels, p.ic, p.oc, target.threads)
    else:
        run = min(p.out_size[2], 12)
        work = gemm.blas_work(p.batch * p.groups, math.prod(p.out_size), p.ic, p.oc, target.threads)
    copied = gemm.copy_cost(copies * p.pixels * p.in_channels, run)
    return _Executor(
        layout=layout, product=gemm.GroupedProduct.of(p, layout, target.threads), copies=copies
    ).conf(
        p,
        target,
        "one BLAS product",
        gemm.packing(p, layout, target.threads),
        gemm.with_copies(work, p, copied, calls=3 + 3 * copies),
        src_layout=None if copies else layout,
    )
