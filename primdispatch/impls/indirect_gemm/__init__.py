"""A GEMM that finds its rows through a table, so that no patch matrix is ever written.

For each output and tap the table names a source pixel, or a row of zeros for padding
(Dukhan, "The Indirect Convolution Algorithm", 2019). It takes any window.
"""

from primdispatch.core.implementation import Algorithm, Conf, Target
from primdispatch.core.problem import Problem
from primdispatch.core.reason import Refusal
from primdispatch.impls.indirect_gemm.on_numpy import numpy_conf


def init_conf(p: Problem, target: Target) -> Conf | Refusal:
    return numpy_conf(p, target)


ALGORITHM = Algorithm("indirect_gemm", ("numpy",), init_conf)
