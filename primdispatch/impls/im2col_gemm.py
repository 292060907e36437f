"""Copy each output's window into a row of a matrix, then multiply by the weights with BLAS.

The copy costs one pass per tap, but a single long product follows. It is the best NumPy choice
for most windows that Winograd cannot take.
"""

import math

import attrs
import numpy as np

from primdispatch.arrays import gemm
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import NumpyExecutor, permuted
from primdispatch.arrays.windows import padded, sliding
from primdispatch.core.implementation import Algorithm, Conf, Target
from primdispatch.core.problem import Extent, Layout, Problem
from primdispatch.desc.dtypes import Array


@attrs.frozen
class _Executor(NumpyExecutor):
    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        source = self.data_shape(p.window_extent(extent), p.in_channels)
        if self.layout is Layout.CHANNELS_LAST:
            return [source, (p.groups, *extent, *p.kernel, p.ic)]
        return [source, (extent[0], p.groups, p.ic, *p.kernel, *extent[1:])]

    def multiply(
        self, p: Problem, src: Array, weights: Array, sums: Array, buffers: list[Array]
    ) -> None:
        source, patches = buffers
        windows = sliding(padded(self.as_data(source), src, p), p.out_size, p)
        windows = windows.reshape(*windows.shape[:-1], p.groups, p.ic)
        if self.layout is Layout.CHANNELS_LAST:
            np.copyto(patches, windows.transpose(7, 0, 1, 2, 3, 4, 5, 6, 8))
            rows: Array = patches.reshape(p.groups, p.pixels, -1)
        else:
            np.copyto(patches, windows.transpose(0, 7, 8, 4, 5, 6, 1, 2, 3))
            rows = patches.reshape(p.batch, p.groups, p.ic * p.taps, -1)
        gemm.grouped_product(p, self.layout, rows, weights, sums)


def init_conf(p: Problem, target: Target) -> Conf:
    layout, depth = gemm.native_layout(p), p.ic * p.taps
    if layout is Layout.CHANNELS_LAST:
        run = p.ic * (p.kernel[2] if p.groups == 1 and p.dilation[2] == 1 else 1)
        work = gemm.blas_work(p.groups, p.pixels, depth, p.oc, target.threads)
    else:
        run = p.out_size[2] if p.strides[2] == 1 else min(p.out_size[2], 12)
        products = p.batch * p.groups
        work = gemm.blas_work(products, math.prod(p.out_size), depth, p.oc, target.threads)
    copied = 2 * p.src_elements + gemm.copy_cost(p.pixels * p.groups * depth, run)
    return _Executor(layout).conf(
        p,
        f"patches of {depth} values, then BLAS",
        permuted(p, gemm.weights_order(layout)),
        gemm.with_copies(work, p, copied, calls=16),
    )


ALGORITHM = Algorithm("im2col_gemm", ("numpy",), init_conf)
