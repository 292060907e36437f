"""The GPU engines under test, and a model of an H100 that runs Triton source on NumPy."""

import functools
import os

import numpy as np
import pytest

import primdispatch as pdx
from primdispatch.api.binder import recent_calls
from primdispatch.backends.gpu import device
from primdispatch.backends.gpu.engine import GpuEngine, _pack_on_host
from primdispatch.core.types import converted
from primdispatch.dispatch.choice import choices
from primdispatch.host.gpu import Gpu
from support import triton_model, unavailable

# Such as "opencl:1", to test another device.
OPENCL = os.environ.get("PRIMDISPATCH_TEST_OPENCL", "opencl")
EVERYTHING = os.environ.get("PRIMDISPATCH_TEST_ALL") == "1"
MARKS = {"opencl": pytest.mark.opencl, "cuda": pytest.mark.cuda, "model": ()}
ON_TENSOR_CORES = [pytest.param("cuda", marks=pytest.mark.cuda), "model"]
H100 = Gpu(
    engine="cuda",
    name="a model of an H100",
    units=132,
    max_lanes=1024,
    shared_bytes=232_448,
    capability=90,
    has_triton=True,
)
_FUNCTIONS = ("conv", "conv_transpose", "matmul", "conv_backward_data")
_PLANNERS = ("plan_conv", "plan_conv_transpose", "plan_matmul")


def require(engine):
    """The opened device. CI has OpenCL wherever it has PyOpenCL, but never a GPU."""
    pytest.importorskip("cupy" if engine == "cuda" else "pyopencl")
    try:
        return device.open_device(engine)
    except device.Unavailable as error:
        (pytest.skip if engine == "cuda" else unavailable)(str(error))


class ModelDevice:
    name, stream = "cuda:0", 0

    def __init__(self, gpu):
        self.gpu, self.device = gpu, self

    def queue(self, like=None):
        return self

    def load(self, program):
        return program

    def allocate(self, nbytes):
        return device.Buffer(np.full(nbytes, 0xFF, np.uint8))

    def keep(self, array):
        return device.Buffer(_bytes(array).copy())

    def upload(self, buffer, array):
        _memory(buffer)[: array.nbytes] = _bytes(array)

    def download(self, buffer, array):
        _bytes(array)[...] = _memory(buffer)[: array.nbytes]

    def clear(self, buffer, nbytes):
        _memory(buffer)[:nbytes] = 0

    def finish(self):
        pass

    def launch(self, source, buffers):
        triton_model.run(source, [_memory(buffer) for buffer in buffers])


def _copy_on_host(target, source):
    """The model runs no C."""
    place = np.ndarray(target.shape, target.dtype, _memory(target.buffer), 0, target.strides)
    place[...] = converted(source.to_host(), target.dtype)


def _bytes(array):
    return array.reshape(-1).view(np.uint8)


def _memory(buffer):
    return buffer.owner[buffer.address :]


@pytest.fixture
def model(monkeypatch):
    """A function that puts a model of a GPU behind `engine="cuda"`, or behind "opencl"."""

    def forget():
        choices.clear()
        recent_calls.clear()

    def install(gpu=H100):
        monkeypatch.setattr(device, "_opened", lambda *_: (ModelDevice(gpu), os.getpid()))
        monkeypatch.setattr(GpuEngine, "copy", lambda _, *views: [(_copy_on_host, *views)])
        monkeypatch.setattr(GpuEngine, "pack", lambda _, *what: [(_pack_on_host, *what)])
        forget()

    yield install
    forget()


@pytest.fixture
def entry(where, algorithm, model, monkeypatch):
    """Sends all calls to "opencl", "cuda" or the "model", and gives the entry's name."""
    engine = OPENCL if where == "opencl" else "cuda"
    model() if where == "model" else require(engine)
    run_everything_on(monkeypatch, engine, in_cupy=where == "cuda")
    return algorithm and f"{algorithm}:{engine.partition(':')[0]}"


def runs_on(where, algorithm):
    """The model runs Triton alone, which OpenCL lacks."""
    return where == "cuda" or (algorithm == "tensor_core") == (where == "model")


def run_everything_on(monkeypatch, engine, *, in_cupy=False):
    """Makes `engine` the default. `in_cupy` moves each call's arrays to the device and back."""
    wrap = _with_cupy if in_cupy else lambda function: function
    for name in _FUNCTIONS + _PLANNERS:
        monkeypatch.setattr(pdx, name, functools.partial(wrap(getattr(pdx, name)), engine=engine))
    if in_cupy:
        monkeypatch.setattr(pdx.Plan, "__call__", _with_cupy(pdx.Plan.__call__))


def _with_cupy(function):
    """Whole buffers are moved, so strides, overlaps and margins are as they were on the host."""
    import cupy

    def wrapped(*arguments, **keywords):
        moved = {}

        def to_device(value):
            if isinstance(value, tuple | list) and any(type(v) is np.ndarray for v in value):
                return [to_device(each) for each in value]
            if type(value) is not np.ndarray or not (value.flags.aligned and value.size):
                return value
            whole = value
            while type(whole.base) is np.ndarray:
                whole = whole.base
            if not whole.flags.forc:
                return value
            stored = whole.ravel("K").view(np.uint8)
            _, copy = moved.setdefault(id(whole), (stored, cupy.asarray(stored)))
            start = copy.data + (value.ctypes.data - whole.ctypes.data)
            return cupy.ndarray(value.shape, value.dtype, start, value.strides)

        arrays = {k: to_device(v) for k, v in keywords.items() if k in ("out", "operands", "bias")}
        result = function(*map(to_device, arguments), **keywords | arrays)
        for stored, copy in moved.values():
            if stored.flags.writeable:
                stored[...] = copy.get()
        return result.get(order="A") if isinstance(result, cupy.ndarray) else result

    return wrapped
