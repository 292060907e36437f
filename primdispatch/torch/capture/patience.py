"""Giving up on open sizes where their formulas grow with each layer, as in Swin's windows."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from primdispatch.torch.capture.state import Uncapturable

# Swin passes both in its first stage, and would go on for over ten minutes. The formulas of
# MobileViT, which is slow to trace too, have up to 23 terms.
_SECONDS, _TERMS = 5.0, 64


class Intricate(Uncapturable):
    """Tracing with open sizes would take too long."""


class Patience(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._end = time.thread_time() + _SECONDS

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and time.thread_time() > self._end:
            formulas = (size.node.expr for size in result.shape if isinstance(size, torch.SymInt))
            if any(_terms(formula) > _TERMS for formula in formulas):
                raise Intricate("its sizes follow from the inputs' in too many steps")
        return result


def _terms(formula: Any) -> int:
    return 1 + sum(map(_terms, formula.args))
