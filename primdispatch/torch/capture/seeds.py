"""The state of PyTorch's random numbers, on the CPU and on each CUDA device."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Seeds(NamedTuple):
    cpu: Any
    cuda: list[Any]  # none until CUDA is in use

    @classmethod
    def now(cls) -> "Seeds":
        on_cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return cls(torch.get_rng_state(), on_cuda)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.cuda)


@contextlib.contextmanager
def seeds_kept() -> Iterator[None]:
    """What is drawn inside is drawn again afterwards."""
    before = Seeds.now()
    try:
        yield
    finally:
        before.restore()
