"""The 1x1 product on the micro-kernel."""

from collections.abc import Callable

import attrs

from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Problem
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder
from primdispatch.jit.values import Int, Ptr
from primdispatch.kernels.epilogue import SRC
from primdispatch.kernels.gemm import gemm_conf
from primdispatch.kernels.indirection import Indirect


@attrs.frozen
class _Consecutive:
    """Row i is source pixel i, so no table is needed."""

    run: int
    groups: int
    taps: int = 1
    pixel_floats: int = 0
    task_floats: int = 0

    def locate(
        self, k: Builder, scratch: Ptr, group: Int, first: Int, count: Int, rows: int
    ) -> Callable[[Int, Int], list[Ptr]]:
        stride = self.groups * self.run
        corner = k.array(SRC) + (first * stride + group * self.run)

        def rows_of(tile: Int, tap: Int) -> list[Ptr]:
            return [corner + (tile * rows + m).at_most(count - 1) * stride for m in range(rows)]

        return rows_of


def generated_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    if p.strides == (1, 1, 1) and p.out_size == p.in_size:
        return gemm_conf(p, target, isa, _Consecutive(p.ic, p.groups), "GEMM on the source")
    return gemm_conf(p, target, isa, Indirect.of(p), "GEMM on the pixels that are read")
