"""Compiled kernels: kept in memory, else read from disk, else generated."""

import functools
import hashlib
import platform
import sys
from pathlib import Path
from typing import Protocol

import attrs

from primdispatch.arrays.buffers import DATA_POINTER_OFFSET
from primdispatch.host.isa import Isa
from primdispatch.host.lru import ByteLru
from primdispatch.host.store import KERNELS
from primdispatch.jit.builder import Builder
from primdispatch.version import __version__

_FORMAT = 1
_LINKER_BYTES = 80 << 10  # what LLVM holds for each loaded kernel


class Spec(Protocol):
    """All that a kernel is compiled for. It is frozen, and its `repr` tells it from any other."""

    @property
    def isa(self) -> Isa: ...

    def emit(self, k: Builder) -> None: ...

    def __hash__(self) -> int: ...


@attrs.frozen(eq=False)
class Kernel:
    address: int
    names: tuple[str, ...]  # of its integer arguments, in order
    owner: object  # keeps the code in memory


kernels: ByteLru[Kernel] = ByteLru(12 << 20)


def kernel_for(spec: Spec) -> Kernel:
    kernel = kernels.get(spec)
    if kernel is None:
        kernel = _load(spec)
        kernels.put(spec, kernel, _LINKER_BYTES)
    return kernel


def generate(spec: Spec) -> Builder:
    k = Builder(spec.isa)
    spec.emit(k)
    return k


def _load(spec: Spec) -> Kernel:
    from primdispatch.jit import llvm

    key = f"{_FORMAT} {__version__} {_generators()} {llvm.VERSION} "
    key += f"{spec.isa.host_features} {type(spec).__module__} {spec!r}"
    record = KERNELS.get(key)
    if record is None:
        k = generate(spec)
        record = " ".join(k.named).encode() + b"\n" + llvm.compile_object(k.module(), spec.isa)
        KERNELS.put(key, record)
    names, image = record.split(b"\n", 1)
    loaded = llvm.Loaded(image, spec.isa)
    return Kernel(loaded.address, tuple(names.decode().split()), loaded)


@functools.cache
def _generators() -> str:
    """Names this platform and this very source, so that no edit meets old code."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{sys.platform} {platform.machine()} {DATA_POINTER_OFFSET}".encode())
    for folder in ("host", "core", "jit", "kernels", "impls"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
