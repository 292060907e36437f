"""The default thread count is what this process may use, not what the host has."""

import os

import pytest
from processes import run_python

from primdispatch.host import cpu


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """An empty control-group tree, on a host with 8 cores, for a process in the group a/b."""
    (tmp_path / "own").write_text("0::/a/b\n")
    monkeypatch.setattr(cpu, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    cpu._quota_cores.cache_clear()
    yield tmp_path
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
    ],
)
def test_container_quotas(cgroups, files, cores):
    for name, text in files.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text + "\n")
    assert cpu.core_budget() == cores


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
