"""The 1x1 product through BLAS, straight on the caller's arrays where they are dense."""

import math

import attrs
import numpy as np

from primdispatch.arrays import gemm
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import NumpyExecutor, permuted
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Layout, Problem
from primdispatch.desc.dtypes import Array


@attrs.frozen
class _Executor(NumpyExecutor):
    picks_pixels: bool = False  # strides or cropping leave some out, so the rest are copied

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        return [self.data_shape(extent, p.in_channels)] if self.picks_pixels else []

    def multiply(
        self, p: Problem, src: Array, weights: Array, sums: Array, buffers: list[Array]
    ) -> None:
        if self.picks_pixels:
            windows = (p.window(axis, 0, size) for axis, size in enumerate(p.out_size))
            cells = (slice(w.start, w.stop, s) for w, s in zip(windows, p.strides, strict=True))
            picked, src = src[:, *cells], self.as_data(buffers[0])
            np.copyto(src, picked, casting="unsafe")
        if self.layout is Layout.CHANNELS_LAST:
            rows: Array = src.reshape(-1, p.groups, p.ic).swapaxes(0, 1)
        else:
            rows = src.transpose(0, 4, 1, 2, 3).reshape(p.batch, p.groups, p.ic, -1)
        gemm.grouped_product(p, self.layout, rows, weights, sums)


def numpy_conf(p: Problem, target: Target) -> Conf:
    layout = gemm.native_layout(p)
    picks_pixels = p.out_size != p.in_size
    if layout is Layout.CHANNELS_LAST:
        run = p.in_channels
        work = gemm.blas_work(p.groups, p.pixels, p.ic, p.oc, target.threads)
    else:
        run = min(p.out_size[2], 12)
        work = gemm.blas_work(p.batch * p.groups, math.prod(p.out_size), p.ic, p.oc, target.threads)
    copied = gemm.copy_cost(picks_pixels * p.pixels * p.in_channels, run)
    return _Executor(layout, picks_pixels).conf(
        p,
        "one BLAS product",
        permuted(p, gemm.weights_order(layout)),
        gemm.with_copies(work, p, copied, calls=3 + 3 * picks_pixels),
        src_layout=None if picks_pixels else layout,
    )
