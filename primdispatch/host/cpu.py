"""The processor's name and caches, and how many of its cores this process may use."""

import contextlib
import functools
import itertools
import math
import os
import platform
import re
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_TYPICAL_L2_BYTES = 512 << 10


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@functools.cache
def _cpu_fields() -> dict[str, str]:
    """What Linux says of the first core. Reading of them all takes long on a large machine."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        fields = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        return {name.strip(): value.strip() for name, _, value in fields}
    return {}


def cpu_name() -> str:
    return _cpu_fields().get("model name") or platform.processor() or platform.machine()


def cpu_flags() -> list[str]:
    return _cpu_fields().get("flags", "").split()


@functools.cache
def l2_bytes() -> int:
    """Or a typical size, where the system does not tell."""
    for index in sorted(_CACHES.glob("index*")):
        size = re.fullmatch(r"([1-9][0-9]*)K", _read(index / "size"))
        if size and _read(index / "level") == "2" and _read(index / "type") != "Instruction":
            return int(size[1]) << 10
    return _TYPICAL_L2_BYTES


@functools.cache
def _quota_cores() -> float:
    """The tightest CPU quota of this process's control group and those above it."""
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(_OWN_CGROUP).splitlines()]
    cores = math.inf
    for group in {Path(), *groups, *(above for own in groups for above in own.parents)}:
        v1 = _CGROUP_ROOT / "cpu" / group
        limit = _read(_CGROUP_ROOT / group / "cpu.max") or (
            f"{_read(v1 / 'cpu.cfs_quota_us')} {_read(v1 / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"([0-9]+) ([1-9][0-9]*)", limit):
            cores = min(cores, int(quota[1]) / int(quota[2]))
    return cores


def core_budget() -> int:
    """Cores that affinity and container quotas leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _quota_cores())))
