"""A kernel's source, with what it takes to launch it."""

from collections.abc import Hashable
from typing import Protocol

import attrs

from primdispatch.backends.gpu.dialects import Dialect
from primdispatch.host.gpu import Gpu

ALIGNMENT = 16  # bytes: of the widest access, and so of the buffers that kernels like


@attrs.frozen
class TensorMap:
    """How Hopper's copy engine (TMA) sees an array. All is in elements, the fastest axis first.

    Outside `shape`, loads give zeros and stores do nothing.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # what one copy moves
    steps: tuple[int, ...]  # between the cells of a box
    rounds_to_tf32: bool = False


@attrs.frozen
class Parameter:
    name: str
    dtype: str
    tensor_map: TensorMap | None = None  # else the kernel gets a pointer
    alignment: int = ALIGNMENT


@attrs.frozen(kw_only=True, cache_hash=True)
class KernelSource:
    name: str
    dialect: Dialect
    text: str
    parameters: tuple[Parameter, ...]
    groups: int  # work groups, or thread blocks
    lanes: int  # work items in each
    stages: int = 0  # of Triton's pipeline
    starts_early: bool = False  # before the stream's last kernel ends, which it then waits for


class Spec(Hashable, Protocol):
    """All that a kernel is written for."""

    def source(self, gpu: Gpu) -> KernelSource: ...
