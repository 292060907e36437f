"""The gradient of the weights: for each tap, the source transposed times the result's gradient.

The sum runs over all the pixels of the batch. Executors add each band's share to a buffer of
totals.
"""

from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.problem import Problem as Problem
from primdispatch.core.reason import Refusal, unsupported
from primdispatch.impls.weights_gradient import generated, on_numpy
from primdispatch.ops.convolution.gradient import WeightsGradient


def _depthwise(p: WeightsGradient, target: Target) -> Conf | Refusal:
    reasons = [
        unsupported(f"{name}_per_group", count, 1, message=f"a group has {count} {what}, want 1")
        for name, count, what in (("ic", p.ic, "inputs"), ("oc", p.oc, "outputs"))
        if count > 1 and (name == "ic" or target.isa)
    ]
    if reasons:
        return tuple(reasons)
    isa = target.isa
    return generated.depthwise_conf(p, target, isa) if isa else on_numpy.depthwise_conf(p, target)


def _gemm(p: WeightsGradient, target: Target) -> Conf:
    isa = target.isa
    return generated.gemm_conf(p, target, isa) if isa else on_numpy.gemm_conf(p, target)


DEPTHWISE = Algorithm("depthwise", (GENERATED, "numpy"), _depthwise)
REFERENCE = Algorithm("reference", ("numpy",), on_numpy.reference_conf)
GEMM = Algorithm("gemm", (GENERATED, "numpy"), _gemm)
