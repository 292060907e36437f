"""Compiles CUDA C with the NVRTC of NVIDIA's wheel, which needs neither a GPU nor CuPy."""

import ctypes
import functools
from pathlib import Path

import pytest

from primdispatch.backends.gpu.dialects import NVRTC_OPTIONS


@functools.cache
def _library():
    folders = pytest.importorskip("nvidia").__path__
    found = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]
    if not found:
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens it by name alone
    return ctypes.CDLL(str(found[0]))


def _output(name, unit):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{name}Size")(unit, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{name}")(unit, content)
    return content.raw


def cubin(source, capability=90):
    nvrtc, unit = _library(), ctypes.c_void_p()
    options = [option.encode() for option in (*NVRTC_OPTIONS, f"-arch=sm_{capability}")]
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(unit), source.encode(), None, 0, None, None)
    try:
        listed = (ctypes.c_char_p * len(options))(*options)
        failed = nvrtc.nvrtcCompileProgram(unit, len(options), listed)
        assert not failed, _output("ProgramLog", unit).decode()
        return _output("CUBIN", unit)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(unit))
