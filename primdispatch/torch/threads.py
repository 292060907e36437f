"""Our tasks run on PyTorch's threads."""

from collections.abc import Callable
from typing import Any

import torch

from primdispatch.backends.cpu.jit import openmp


def runtime() -> openmp.Runtime | None:
    return openmp.runtime_of(torch._C.__file__)


def on_pytorchs_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with openmp.borrowed(runtime()):
            return function(*args)

    return run
