"""PyTorch models on primdispatch. It needs the `torch` extra.

`capture` and the back end each give graphs of ATen operators. `partition` cuts one into networks
and what stays in PyTorch, `operators` translates the former, and `converted` runs both in turn.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note('primdispatch.torch needs PyTorch: pip install "primdispatch[torch]"')
    raise

from primdispatch.torch.compiled import backend
from primdispatch.torch.optimized import optimize

__all__ = ["backend", "optimize"]
