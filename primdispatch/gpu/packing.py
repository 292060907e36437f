"""Packing weights that are on the device, with no copy to the host and no wait."""

from primdispatch.desc.dtypes import NUMPY_DTYPES
from primdispatch.gpu.arrays import DeviceArray, launch
from primdispatch.gpu.rearrange import Blocks
from primdispatch.gpu.split import FindScales, Split, WriteParts


def packed_on_device(packing: Blocks | Split, weights: DeviceArray) -> DeviceArray:
    """What `packing.pack` gives on the host."""
    queue = weights.queue
    packed = DeviceArray.empty(queue, (packing.size,), NUMPY_DTYPES[packing.dtype])
    if packing.size > weights.size:
        queue.clear(packed.buffer, packing.size * packed.itemsize)
    if isinstance(packing, Blocks):
        launch(queue, weights.rearrangement(packing.digits, packed), weights, packed)
    else:
        copy = weights.rearrangement(packing.blocks.digits, packed)
        launch(queue, FindScales(packing, copy.strides, copy.dtype, copy.lanes), weights, packed)
        launch(queue, WriteParts(packing, copy), weights, packed, packed)
    return packed
