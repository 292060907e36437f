"""Shifting the vectors of channels so that each lies in one cache line.

NumPy's arrays usually start inside a line, which makes a channel-wise kernel a third slower.
"""

from primdispatch.backends.cpu.jit.builder import Builder
from primdispatch.backends.cpu.jit.values import Int
from primdispatch.backends.cpu.kernels.channelwise.packing import Lanewise
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.cpu.kernels.source import Reader, Source


def may_align(
    source: Source, packing: Lanewise, epilogue: VectorEpilogue, least_vectors: int
) -> bool:
    """The channels left over at both ends cost extra, which too few vectors do not repay."""
    groups, oc, ic = packing.shape[:3]
    vectors, rest = divmod(groups, packing.isa.lanes)
    is_wide = source.dtype == epilogue.dtype == "f32"
    return is_wide and ic == oc == 1 and not rest and vectors >= least_vectors


def shift_onto_lines(k: Builder, reader: Reader, loads_per_store: float) -> Int:
    """In lanes. It can suit only one array, and a split store costs about three split loads."""
    return k.address(reader.array if loads_per_store > 3 else k.array("dst")) // 4 % k.lanes
