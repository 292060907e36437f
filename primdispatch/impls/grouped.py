"""Narrow groups, as in ResNeXt: several whole groups share one vector of channels.

A GEMM per group would leave most lanes empty. Here each input channel is shuffled into the lanes of
its own group's outputs, so no product mixes two groups.
"""

from collections.abc import Iterator

from primdispatch.backends.cpu.kernels.channelwise import channelwise_conf
from primdispatch.core.implementation import GENERATED, Algorithm, Conf, Target
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import float_lane_refusals, running_sum_refusals
from primdispatch.host.isa import Isa
from primdispatch.ops.convolution.problem import Convolution
from primdispatch.units import counted

_MAX_INPUTS = 8  # each is unrolled


def _refusals(p: Convolution, isa: Isa) -> Iterator[Reason]:
    if p.groups == 1:
        yield unsupported("groups", 1, 2, message="groups is 1, want 2 or more")
        return
    most = min(_MAX_INPUTS, isa.lanes)
    if not 2 <= p.ic <= most:
        message = f"a group has {counted(p.ic, 'input')}, want 2 to {most}"
        yield unsupported("ic_per_group", p.ic, (2, most), message=message)
    if p.is_integer:
        yield from float_lane_refusals(p.sum_bound)
    yield from running_sum_refusals(p.ic * p.taps, p.arithmetic)


def init_conf(p: Convolution, target: Target) -> Conf | Refusal:
    assert target.isa
    return tuple(_refusals(p, target.isa)) or channelwise_conf(p, target, target.isa)


ALGORITHM = Algorithm("grouped", (GENERATED,), init_conf)
