"""The definition, in float64, for every valid problem. It is there to be read and trusted."""

import math

import attrs
import numpy as np

from primdispatch.arrays import epilogue
from primdispatch.arrays.blas import small_product_limit
from primdispatch.arrays.direct import direct_gradient, direct_sums, less, loops_over_taps
from primdispatch.arrays.executor import packing_work, permuted
from primdispatch.arrays.wide import exact_result
from primdispatch.core.cost import Work
from primdispatch.core.implementation import Algorithm, Conf, Runner, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.core.types import S64
from primdispatch.desc.dtypes import Array


def _compute(
    p: Problem, src: Array, weights: Array, bias: Array | None, dst: Array, *operands: Array
) -> None:
    weights = weights.reshape(p.weights_shape)
    if p.reads_only:
        direct_gradient(p, src, dst, weights)
        return
    sums = _sums(p, src, weights, np.float64, operands[-1].item() if p.has_src_zero_point else 0)
    if p.arithmetic is S64:
        wrapped = _sums(p, src, weights, np.int64)
        if bias is not None:
            wrapped, sums, bias = wrapped + bias, sums + bias, None
        if not p.steps:
            dst[...] = exact_result(wrapped, sums, dst.dtype)
            return
        sums = exact_result(wrapped, sums, sums.dtype)
    epilogue.finish(p, sums, bias, dst, *operands)


def _sums(p: Problem, src: Array, weights: Array, dtype: type, zero_point: float = 0) -> Array:
    sums: Array = np.empty((*p.extent, p.out_channels), dtype)
    if p.kind == "matmul":
        src, matrices = less(src, zero_point), weights[..., 0, 0, 0]
        np.einsum("ndhwi,noi->ndhwo", src, matrices, out=sums, dtype=dtype, casting="unsafe")
    else:
        direct_sums(p, src, weights, sums, zero_point)
    return sums


@attrs.frozen
class _Executor:
    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        per_pixel = 8 * (p.in_channels + 2 * p.out_channels) + epilogue.temporary_bytes(p, 8)
        if p.arithmetic is S64:
            per_pixel += 8 * 6 * p.out_channels  # the low bits, and what `exact_result` makes
        read = min(math.prod(p.window_extent(extent)), math.prod(extent) * p.taps)
        shifted = p.has_src_zero_point * 4 * read * p.in_channels
        one_tap = p.out_channels * p.ic if p.taps <= math.prod(extent) and p.kind != "matmul" else 0
        return math.prod(extent) * per_pixel + shifted + 8 * one_tap

    def build(self, p: Problem, threads: int) -> Runner:
        return lambda src, weights, bias, dst, operands, _: [
            (_compute, p, src, weights, bias, dst, *operands)
        ]


def init_conf(p: Problem, target: Target) -> Conf:
    per_tap = p.pixels * (p.in_channels + p.out_channels) + p.out_channels * p.ic
    packing = permuted(p, "goidhw")
    if p.reads_only:
        packing = attrs.evolve(packing, dtype="f64")
    elif p.weights.dtype == "u64" and p.arithmetic is S64:
        packing = attrs.evolve(packing, dtype="u64")
    return Conf(
        summary=f"the definition, summed in {'int64' if p.arithmetic is S64 else 'float64'}",
        executor=_Executor(),
        packing=packing,
        packing_work=packing_work(p, packing),
        work=Work(
            flops=p.flops * (4 if loops_over_taps(p) and p.kind != "matmul" else 200),
            numpy_bytes=8 * (5 * p.taps * per_tap + epilogue.passes(p) * p.dst_elements),
            calls=40 + 20 * min(p.taps, p.pixels) + 3 * len(p.steps),
        ),
        src_layout=None,
        dst_layout=None,
        takes_views=True,
        any_dilation=True,
        blas_threads=not small_product_limit(target.threads),
        band_bytes=16 << 20,
    )


ALGORITHM = Algorithm("reference", ("numpy",), init_conf)
