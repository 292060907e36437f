"""The cores and the memory that count are what this process may use, not what the host has."""

import os

import pytest
from support.processes import run_python

from primdispatch.host import cgroups, cpu, free_memory

MIB = 1 << 20


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """A function that writes the tree, on a host with 8 cores, for a process in the group a/b."""
    (tmp_path / "own").write_text("5:pids:/other\n4:memory:/a/b\n3:cpu,cpuacct:/a/b\n0::/a/b\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    cpu._quota_cores.cache_clear()
    yield write
    cpu._quota_cores.cache_clear()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu.max": "100000 0"}, 8),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"other/cpu.max": "100000 100000"}, 8),
    ],
)
def test_container_quotas(control_groups, files, cores):
    control_groups(files)
    assert cpu.core_budget() == cores


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 30 * MIB, "memory.current": 20 * MIB},
        {"a/b/memory.max": 30 * MIB, "a/b/memory.current": 20 * MIB, "a/memory.max": "max"},
        # The neighbours have taken most of what the group above allows.
        {"a/b/memory.max": 50 * MIB, "a/memory.max": 90 * MIB, "a/memory.current": 80 * MIB},
        {
            "a/memory.max": 30 * MIB,
            "a/memory.current": 29 * MIB,
            "a/memory.stat": f"anon 5\ninactive_file {4 * MIB}\nactive_file {5 * MIB}",
        },
        {
            "memory/a/b/memory.limit_in_bytes": 2**63 - 4096,
            "memory/a/memory.limit_in_bytes": 30 * MIB,
            "memory/a/memory.usage_in_bytes": 24 * MIB,
            "memory/a/memory.stat": f"inactive_file 0\ntotal_inactive_file {4 * MIB}",
        },
    ],
)
def test_ten_mib_are_free_under_nested_memory_limits(control_groups, files):
    control_groups(files | {"other/memory.max": 1})
    free_memory.require(10 * MIB, "this")
    with pytest.raises(MemoryError, match="this needs"):
        free_memory.require(10 * MIB + 1, "this")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_a_process_held_to_one_cpu_starts_no_worker():
    printed = run_python("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import numpy as np, primdispatch as pdx
        from primdispatch.host.cpu import core_budget
        before = len(os.listdir("/proc/self/task"))
        y = pdx.conv(np.ones((4, 64, 56, 56), "float32"), np.ones((64, 64, 3, 3)))
        print(core_budget(), len(os.listdir("/proc/self/task")) - before, np.allclose(y, 576))
    """)
    assert printed.split() == ["1", "0", "True"]
