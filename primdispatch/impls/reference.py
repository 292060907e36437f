"""The definition, in float64, for every valid problem. It is there to be read and trusted."""

import math

import attrs
import numpy as np

from primdispatch.arrays import epilogue
from primdispatch.arrays.blas import small_product_limit
from primdispatch.arrays.direct import direct_sums
from primdispatch.arrays.executor import packing_work, permuted, weights_shape
from primdispatch.core.cost import Work
from primdispatch.core.implementation import Algorithm, Conf, Runner, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.desc.dtypes import Array


def _convolve(
    p: Problem, src: Array, weights: Array, bias: Array | None, dst: Array, *operands: Array
) -> None:
    sums = np.empty(dst.shape, np.float64)
    direct_sums(p, src, weights.reshape(weights_shape(p)), sums)
    epilogue.finish(p, sums, bias, dst, *operands)


@attrs.frozen
class _Executor:
    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        per_pixel = p.in_channels + (2 + epilogue.TEMPORARIES * bool(p.steps)) * p.out_channels
        one_tap = p.out_channels * p.ic if p.taps <= math.prod(extent) else 0
        return 8 * (math.prod(extent) * per_pixel + one_tap)

    def build(self, p: Problem, threads: int) -> Runner:
        return lambda src, weights, bias, dst, operands, _: [
            (_convolve, p, src, weights, bias, dst, *operands)
        ]


def init_conf(p: Problem, target: Target) -> Conf:
    per_tap = p.pixels * (p.in_channels + p.out_channels) + p.out_channels * p.ic
    packing = permuted(p, "goidhw")
    return Conf(
        summary="the definition, summed in float64",
        executor=_Executor(),
        packing=packing,
        packing_work=packing_work(p, packing),
        work=Work(
            flops=p.flops * (4 if p.taps <= p.pixels else 200),
            numpy_bytes=8 * (5 * p.taps * per_tap + epilogue.passes(p) * p.dst_elements),
            calls=40 + 20 * min(p.taps, p.pixels) + 3 * len(p.steps),
        ),
        src_layout=None,
        dst_layout=None,
        takes_views=True,
        blas_threads=not small_product_limit(target.threads),
        band_bytes=16 << 20,
    )


ALGORITHM = Algorithm("reference", ("numpy",), init_conf)
