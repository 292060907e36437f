"""Which tests and examples a run collects."""

import importlib.util
import zlib

import pytest

# Modules and pages that import an extra.
_NEEDS = {
    "torch": ["primdispatch/torch", "docs/pytorch.md"],
    "onnx": ["primdispatch/onnx", "primdispatch/cli/model.py", "docs/onnx.md"],
    "dask": ["primdispatch/dask.py", "docs/dask.md"],
    "pyopencl": ["primdispatch/gpu/opencl.py", "docs/gpu.md"],
    "cupy": ["primdispatch/gpu/cuda.py"],
    "triton": [
        "primdispatch/gpu/triton_compiler.py",
        "primdispatch/impls/on_gpu/tensor_core/kernel.py",
    ],
    "llvmlite": ["primdispatch/jit/llvm.py", "tests/vnni.py"],
}
collect_ignore = [
    path for name, paths in _NEEDS.items() if not importlib.util.find_spec(name) for path in paths
]


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", help="K/N: run the Kth of N parts of the tests")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    part, parts = map(int, config.getoption("share").split("/"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % parts == part - 1]
