"""Winograd's minimal filtering for 3x3 kernels: F(2,3) and F(4,3).

Tiles of the source and the weights are transformed so that a convolution becomes one small matrix
product per tile position (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks",
2015). That saves 2.25 or 4 times the multiplications, and wins unless channels or tiles are few.
"""

from collections.abc import Iterator

from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.problem import Problem as Problem
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import inexact_refusals
from primdispatch.impls.winograd import integer
from primdispatch.impls.winograd.generated import generated_conf
from primdispatch.impls.winograd.on_numpy import numpy_conf
from primdispatch.impls.winograd.transforms import TILES
from primdispatch.ops.convolution.problem import Convolution


def _refusals(p: Convolution, target: Target) -> Iterator[Reason]:
    if p.spatial(p.kernel) != (3, 3):
        yield unsupported("kernel", p.spatial(p.kernel), (3, 3))
    if p.strides != (1, 1, 1):
        yield unsupported("strides", p.spatial(p.strides), (1,) * p.rank)
    if p.dilation != (1, 1, 1):
        yield unsupported("dilation", p.spatial(p.dilation), (1,) * p.rank)
    if p.groups != 1:
        yield unsupported("groups", p.groups, 1)
    if p.is_integer and not target.isa:
        yield from inexact_refusals(p.src.dtype)
    elif p.is_integer and p.sum_bound > (most := integer.LARGEST_SUM):
        message = f"a sum could reach {p.sum_bound:,}, and its transforms are exact up to {most:,}"
        yield unsupported("exactness", p.sum_bound, most, message=message)


def init_conf(p: Convolution, target: Target) -> Conf | Refusal:
    if reasons := tuple(_refusals(p, target)):
        return reasons
    isa = target.isa
    confs = (
        generated_conf(p, target, isa, tile) if isa else numpy_conf(p, target, tile)
        for tile in ((integer.TILE,) if p.is_integer else TILES)
    )
    return min(confs, key=lambda conf: conf.seconds(p, target))


ALGORITHM = Algorithm("winograd", (GENERATED, "numpy"), init_conf, kind="winograd")
