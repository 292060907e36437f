"""How much more memory this process may take. Linux grants more, and kills it on first use."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from primdispatch.dispatch.units import size

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require(nbytes: int, purpose: str) -> None:
    free = max(0, min(_limits(), default=math.inf))
    if nbytes > free:
        raise MemoryError(f"{purpose} needs {size(nbytes)} of memory, and {size(free)} is free")


def _limits() -> Iterator[float]:
    if available := _number("/proc/meminfo", "MemAvailable:"):
        yield available << 10
    else:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMITS:
        if limit := _number(path):
            yield limit - (_number("/proc/self/status", "VmRSS:") << 10)
    if sys.platform != "win32":
        import resource

        for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - (_number("/proc/self/status", used) << 10)


def _number(path: str, label: str = "") -> int:
    """0 where the system does not tell."""
    try:
        found = re.search(rf"^{label}\s*([0-9]+)", Path(path).read_text(), re.MULTILINE)
    except (OSError, ValueError):
        return 0
    return int(found[1]) if found else 0
