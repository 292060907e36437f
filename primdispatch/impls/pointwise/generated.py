"""The 1x1 product on the micro-kernel."""

import attrs

from primdispatch.backends.cpu.kernels.gemm import gemm_conf
from primdispatch.backends.cpu.kernels.indirection import Indirect
from primdispatch.backends.cpu.kernels.rows import Consecutive
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.reason import heuristic
from primdispatch.host.isa import Isa
from primdispatch.ops.convolution.problem import Convolution


def generated_conf(p: Convolution, target: Target, isa: Isa) -> Conf:
    if p.strides == (1, 1, 1) and p.out_size == p.in_size:
        return gemm_conf(p, target, isa, Consecutive(p.ic, p.groups), "GEMM on the source")
    conf = gemm_conf(p, target, isa, Indirect.of(p), "GEMM on the pixels that are read")
    message = "with pixels to skip, it would run the code of indirect_gemm"
    return attrs.evolve(
        conf, objections=(heuristic("alias", "pointwise", "indirect_gemm", message=message),)
    )
