"""A 1x1 convolution is a plain matrix product: pixels by input channels, times the weights."""

from collections.abc import Iterator

from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.problem import Problem as Problem
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.impls.pointwise.generated import generated_conf
from primdispatch.impls.pointwise.on_numpy import numpy_conf
from primdispatch.ops.convolution.problem import Convolution


def _refusals(p: Convolution) -> Iterator[Reason]:
    if p.taps != 1:
        yield unsupported("kernel", p.spatial(p.kernel), (1,) * p.rank)
    if p.is_padded:
        padding = tuple(zip(p.spatial(p.pad_l), p.spatial(p.pad_r), strict=True))
        yield unsupported("padding", padding, ((0, 0),) * p.rank)


def init_conf(p: Convolution, target: Target) -> Conf | Refusal:
    if reasons := tuple(_refusals(p)):
        return reasons
    return generated_conf(p, target, target.isa) if target.isa else numpy_conf(p, target)


ALGORITHM = Algorithm("pointwise", (GENERATED, "numpy"), init_conf, generates_f64=True)
