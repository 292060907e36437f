"""PyTorch models with their convolutions on primdispatch. It needs the `torch` extra."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note('primdispatch.torch needs PyTorch: pip install "primdispatch[torch]"')
    raise

from primdispatch.torch.compiled import backend
from primdispatch.torch.optimized import optimize

__all__ = ["backend", "optimize"]
