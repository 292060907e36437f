"""How much more memory this process may take. Linux grants more, and kills it on first use."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from primdispatch.host import cgroups
from primdispatch.units import size

_STATUS = Path("/proc/self/status")
_AVAILABLE_PHYSICAL = 2


def require(nbytes: int, purpose: str) -> None:
    free = max(0, min(_limits()))
    if nbytes > free:
        raise MemoryError(f"{purpose} needs {size(nbytes)} of memory, and {size(free)} is free")


def _limits() -> Iterator[float]:
    yield cgroups.free_bytes()
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        yield status[_AVAILABLE_PHYSICAL]
    else:
        import resource

        if available := cgroups.number(Path("/proc/meminfo"), "MemAvailable:"):
            yield available << 10
        else:
            with contextlib.suppress(ValueError, OSError):
                yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - ((cgroups.number(_STATUS, used) or 0) << 10)
