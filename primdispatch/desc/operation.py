"""Any descriptor that can be dispatched, and what its tensors are to the computation."""

from primdispatch.desc.conv import FORWARD, ConvDesc, DeconvDesc
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.memory import MemoryDesc

Desc = ConvDesc | DeconvDesc | MatmulDesc


def prop_kind_of(desc: Desc) -> str:
    return FORWARD[0] if isinstance(desc, MatmulDesc) else desc.prop_kind


def is_reversed(desc: Desc) -> bool:
    """Whether the descriptor's dst is the computation's source, and its src the destination.

    The gradient of the data runs the other way. A deconvolution's weights have the same gradient
    as those of the convolution that it is the transpose of.
    """
    if prop_kind_of(desc) == "backward_weights":
        return isinstance(desc, DeconvDesc)
    return prop_kind_of(desc) == "backward_data"


def data_of(desc: Desc) -> tuple[MemoryDesc, MemoryDesc]:
    """The computation's source and destination."""
    return (desc.dst, desc.src) if is_reversed(desc) else (desc.src, desc.dst)
