"""A matrix product through BLAS."""

import math
from collections.abc import Iterator

import attrs

from primdispatch.arrays import gemm
from primdispatch.arrays.blas import small_product_limit
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import Band, NumpyExecutor, Permuted, matrices, reading_in_place
from primdispatch.core.implementation import Call, Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.desc.dtypes import Array


@attrs.frozen(kw_only=True)
class _Executor(NumpyExecutor):
    packing: Permuted
    limit: int

    def buffers(self, p: Problem, extent: Extent) -> list[Shape]:
        return [gemm.spare_shape(math.prod(extent) * p.oc, p.ic)]

    def multiply(self, p: Problem, band: Band, buffers: list[Array]) -> Iterator[Call]:
        if self.packing.order == "goidhw":
            panels = band.weights.reshape(p.batch, 1, p.oc, p.ic).mT
        else:
            panels = band.weights.reshape(p.batch, -1, p.ic, self.packing.width)
        rows, sums = band.src.reshape(p.batch, -1, p.ic), band.sums.reshape(p.batch, -1, p.oc)
        yield from gemm.product(rows, panels, sums, self.limit, buffers[0])


def numpy_conf(p: Problem, target: Target) -> Conf:
    rows, packing, limit = math.prod(p.out_size), matrices(p, p.arithmetic.name), 0
    if not p.packs_each_call and rows > 1 and (width := gemm.panel_width(p, target.threads)) < p.oc:
        packing, limit = attrs.evolve(packing, width=width), small_product_limit(target.threads)
    work = gemm.blas_work(p.batch, rows, p.ic, p.oc, target.threads)
    executor = _Executor(packing=packing, limit=limit)
    conf = executor.conf(p, target, "BLAS", packing, work, src_layout=p.src.layout)
    return reading_in_place(p, conf, packing)
