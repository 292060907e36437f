"""The 1x1 product on the micro-kernel."""

from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Problem
from primdispatch.host.isa import Isa
from primdispatch.kernels.gemm import gemm_conf
from primdispatch.kernels.indirection import Indirect
from primdispatch.kernels.rows import Consecutive


def generated_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    if p.strides == (1, 1, 1) and p.out_size == p.in_size:
        return gemm_conf(p, target, isa, Consecutive(p.ic, p.groups), "GEMM on the source")
    return gemm_conf(p, target, isa, Indirect.of(p), "GEMM on the pixels that are read")
