"""What differs for a model on a CUDA device: which nodes a network takes, and how precisely."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from primdispatch.backends.gpu.device import Unavailable, open_device
from primdispatch.torch.nodes import CONVOLUTIONS, PRODUCTS, operation, tensors_of

CPU = torch.device("cpu")
_CUDA_TYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int32}
_CUDA_TYPES |= {torch.int8, torch.uint8, torch.bool}


def device_of(nodes: list[Node]) -> Any:
    """Where a graph's networks run: with its first product, or else with its first tensor."""
    products_first = sorted(nodes, key=lambda node: operation(node) not in PRODUCTS)
    return next((each.device for node in products_first for each in tensors_of(node)), CPU)


def objection_to_place(node: Node, device: Any) -> str | None:
    """Why the networks on `device` cannot have the tensors of this node."""
    for tensor in (tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)):
        if tensor.device.type not in ("cpu", "cuda"):
            return f"it runs on {tensor.device.type}"
        if tensor.device != device:
            return f"it has a tensor on {tensor.device}, and the layers are on {device}"
        if tensor.is_cuda and tensor.dtype not in _CUDA_TYPES:
            return f"no GPU kernel takes {tensor.dtype}"
    return _objection_to_engine(str(device)) if device.type == "cuda" else None


@functools.cache
def _objection_to_engine(engine: str) -> str | None:
    try:
        open_device(engine)
    except Unavailable as error:
        return error.with_fix
    return None


def precision_settings(nodes: Iterable[Node]) -> set[Any]:
    """PyTorch's settings that say whether these nodes may round f32 to tf32."""
    return {
        torch.backends.cudnn.conv if operation(node) in CONVOLUTIONS else torch.backends.cuda.matmul
        for node in nodes
        if operation(node) in PRODUCTS
        and any(each.is_cuda and each.dtype == torch.float32 for each in tensors_of(node))
    }


def allow_tf32(settings: set[Any]) -> bool:
    return all(each.fp32_precision == "tf32" for each in settings)


def wait_for(values: Iterable[Any]) -> None:
    """Until all work is done on the devices of these tensors."""
    for device in {each.device for each in values if torch.is_tensor(each) and each.is_cuda}:
        torch.cuda.synchronize(device)


def is_being_captured() -> bool:
    """Whether this thread's work is recorded in a CUDA graph, instead of being done."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
