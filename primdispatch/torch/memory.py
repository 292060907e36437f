"""How a tensor, real or traced, lies in memory."""

from typing import Any

import torch

Order = tuple[int, ...]  # a tensor's axes, outermost first

_SOME_SIZE = 2  # for a size that depends on values, and so is unknown while tracing


def hint_of(size: Any) -> int:
    """A size as it was while tracing. Asking adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _SOME_SIZE if hint is None else int(hint)


def order_of(tensor: Any) -> Order:
    """Axes of one element count too: their strides steer PyTorch's choice of layout."""
    sizes, strides = tensor.shape, tensor.stride()
    if isinstance(tensor, torch._subclasses.FakeTensor):
        sizes, strides = list(map(hint_of, sizes)), list(map(hint_of, strides))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def stored_as(tensor: Any, order: Order) -> Any:
    """The tensor, dense, with its axes in this order. It is copied only if it must be."""
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(tensor.shape[axis], 1)
    if tensor.stride() == tuple(strides):
        return tensor
    return tensor.permute(order).contiguous().as_strided(tensor.shape, strides)


def dense(tensor: Any) -> Any:
    """The tensor itself, or a copy if its elements have gaps or overlap."""
    if tensor.is_contiguous() or tensor.permute(order_of(tensor)).is_contiguous():
        return tensor
    return tensor.clone()


def bits(tensor: Any) -> Any:
    """The elements' bits in memory order, as integers: these compare exactly, even for NaN."""
    flat = tensor.permute(order_of(tensor)).contiguous().as_strided((tensor.numel(),), (1,))
    raw = flat.view(torch.uint8)
    wide = torch.int64  # `equal` takes as long for a byte as for these
    if len(raw) % wide.itemsize or raw.storage_offset() % wide.itemsize:
        return raw
    return raw.view(wide)
