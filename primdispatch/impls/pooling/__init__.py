"""Pooling. Generated code keeps a pixel's channels in registers; NumPy takes an axis at a time."""

from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.reason import Refusal
from primdispatch.impls.pooling import generated, on_numpy
from primdispatch.ops.pooling.problem import Pooling


def _init_conf(p: Pooling, target: Target) -> Conf | Refusal:
    return generated.init_conf(p, target) if target.isa else on_numpy.init_conf(p)


ALGORITHM = Algorithm("sliding", (GENERATED, "numpy"), _init_conf)
REFERENCE = Algorithm("reference", ("numpy",), lambda p, target: on_numpy.reference(p))
