"""The one step from any descriptor to its problem."""

from __future__ import annotations

from primdispatch.desc.attr import Attr
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.operation import Desc
from primdispatch.ops.convolution.gradient import WeightsGradient, gradient_for
from primdispatch.ops.convolution.problem import convolution_for
from primdispatch.ops.matmul.problem import matmul_for
from primdispatch.ops.product import Product


def normalise(desc: Desc, attr: Attr, one_call: bool = False) -> Product | WeightsGradient:
    if isinstance(desc, MatmulDesc):
        return matmul_for(desc, attr, one_call)
    if desc.prop_kind == "backward_weights":
        return gradient_for(desc, attr, one_call)
    return convolution_for(desc, attr, one_call)
