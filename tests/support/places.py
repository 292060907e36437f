"""Where each case of a test runs: on the CPU, OpenCL, CUDA, or the NumPy model of Triton.

PoCL takes most of a second to compile a kernel. So a test that the CPU shares runs once there and
once on the model, and its name decides the case. PRIMDISPATCH_TEST_ALL=1 runs every case, as is
always done on CUDA.
"""

import os
import zlib
from collections import defaultdict

import pytest

EVERYTHING = os.environ.get("PRIMDISPATCH_TEST_ALL") == "1"
_NEEDS = {"opencl": [pytest.mark.opencl], "cuda": [pytest.mark.cuda]}


def marks(where):
    return [pytest.mark.on(where), *_NEEDS.get(where, ())]


def on(*places):
    """Parameters for `engine`, which must be indirect."""
    return [pytest.param(where, marks=marks(where)) for where in places]


def gpu_entries(*algorithms):
    """Parameters for `entry`. The model runs Triton alone, which OpenCL lacks."""
    return [
        pytest.param(
            f"{name}:{'opencl' if where == 'opencl' else 'cuda'}",
            marks=marks(where),
            id=f"{name}:{where}",
        )
        for name in algorithms
        for where in ("model" if name == "tensor_core" else "opencl", "cuda")
    ]


def place_of(item):
    mark = item.get_closest_marker("on")
    return mark.args[0] if mark else "cpu"


def worth_running(items):
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0], place_of(item)].append(item)
    dropped = set()
    for (test, where), group in cases.items():
        if where != "cpu" and "engine" not in group[0].fixturenames:
            dropped.update(group)
        elif where in ("opencl", "model") and (test, "cpu") in cases and not EVERYTHING:
            drawn = group[zlib.crc32(test.encode()) % len(group)]
            dropped.update(
                i for i in group if i is not drawn or i.get_closest_marker("many_kernels")
            )
    return [item for item in items if item not in dropped]
