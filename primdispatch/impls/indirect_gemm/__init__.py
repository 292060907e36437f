"""A GEMM that finds its rows through a table, so that no patch matrix is ever written.

For each output and tap the table names a source pixel, or a row of zeros for padding
(Dukhan, "The Indirect Convolution Algorithm", 2019). It takes any window.
"""

from primdispatch.backends.cpu.kernels.gemm import gemm_conf
from primdispatch.backends.cpu.kernels.indirection import Indirect
from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.problem import Problem as Problem
from primdispatch.core.reason import Refusal
from primdispatch.impls.indirect_gemm.on_numpy import numpy_conf
from primdispatch.ops.convolution.problem import Convolution


def init_conf(p: Convolution, target: Target) -> Conf | Refusal:
    if target.isa is None:
        return numpy_conf(p, target)
    rows = Indirect.of(p)
    return gemm_conf(p, target, target.isa, rows, f"{rows.taps} runs of {rows.run} values")


ALGORITHM = Algorithm("indirect_gemm", (GENERATED, "numpy"), init_conf, generates_f64=True)
