"""Loading and launching a cubin, through NVIDIA's bindings of the driver."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cuda.bindings import driver

from primdispatch.backends.gpu.source import KernelSource, Parameter
from primdispatch.backends.numpy.buffers import address
from primdispatch.core.types import itemsize
from primdispatch.desc.dtypes import Array

Addresses = tuple[int, ...]  # one for each of a kernel's parameters
Value = TypeVar("Value")

_MAP_TYPES = {"f16": "FLOAT16", "f32": "FLOAT32", "bf16": "BFLOAT16", "tf32": "TFLOAT32"}
_MAP_BYTES = 128  # and its alignment
_MAP_VERSION = 12000  # of the call that encodes one
_RECENT_CALLS = 32  # allocators hand out the same few addresses, and tensor maps are slow to make


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The first result of one of the driver's functions, if it has any."""
    results = function(*arguments)
    if results[0]:
        raise _error(function.__name__, driver.CUresult(results[0]))
    return results[1] if len(results) > 1 else None


def _error(name: str, status: Any) -> Exception:
    kind = MemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
    return kind(f"CUDA's {name} failed with {status.name}")


class Context:
    """A device's primary context, which CuPy and PyTorch use too. It is current inside `with`."""

    def __init__(self, number: int) -> None:
        call(driver.cuInit, 0)
        self._handle = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, number))

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        call(driver.cuCtxPopCurrent)


@contextlib.contextmanager
def beside_any_capture() -> Iterator[None]:
    """Lets this thread allocate and wait, which would otherwise spoil a capture in progress."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    mode = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(exchange, mode)


def order_streams(first: int, second: int) -> None:
    event = call(driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    call(driver.cuEventRecord, event, first)
    call(driver.cuStreamWaitEvent, second, event, 0)
    call(driver.cuEventDestroy, event)


class Arguments(NamedTuple):
    """Those of one launch, as the driver reads them."""

    table: int  # the address of `pointers`
    pointers: Array  # to each of `values`
    values: list[Array]


class Function:
    """A loaded kernel. `metadata` is Triton's, if Triton compiled it."""

    def __init__(self, context: Context, source: KernelSource, cubin: bytes, metadata: Any) -> None:
        self.source = source
        self._shared_bytes = metadata.shared if metadata else 0
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        self._layouts = [p.tensor_map and next(maps) for p in source.parameters]
        self._spare = 2 if metadata else 0  # Triton's scratch pointers
        self._arguments: dict[Addresses, Arguments] = {}
        self._configs: dict[int, Any] = {}
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with context, beside_any_capture():
            self.module = call(driver.cuModuleLoadData, cubin)
            self._function = call(driver.cuModuleGetFunction, self.module, source.name.encode())
            call(driver.cuFuncSetAttribute, self._function, most_shared, self._shared_bytes)

    def launch(self, stream: int, addresses: Addresses) -> None:
        """The context must be current."""
        config, arguments = self._configs.get(stream), self.arguments(addresses)
        if config is None:
            config = _remembered(self._configs, stream, self._config(stream))
        call(driver.cuLaunchKernelEx, config, self._function, arguments.table, 0)

    def node(self, arguments: Arguments) -> Any:
        """The same launch as a node of a graph."""
        node = self._sized(driver.CUDA_KERNEL_NODE_PARAMS())
        node.func, node.kernelParams = self._function, arguments.table
        return node

    def arguments(self, addresses: Addresses) -> Arguments:
        if found := self._arguments.get(addresses):
            return found
        values: list[Array] = []
        for parameter, layout, start in zip(
            self.source.parameters, self._layouts, addresses, strict=True
        ):
            if parameter.tensor_map:
                values.append(_encode(parameter, layout, start))
                values += [np.array(n, np.int32) for n in parameter.tensor_map.shape[::-1]]
                values += [np.array(n, np.int64) for n in parameter.tensor_map.strides[::-1]]
            else:
                values.append(np.array(start, np.uint64))
        values += [np.array(0, np.uint64)] * self._spare
        pointers = np.array(list(map(address, values)), np.uint64)
        return _remembered(
            self._arguments, addresses, Arguments(address(pointers), pointers, values)
        )

    def _config(self, stream: int) -> Any:
        config = self._sized(driver.CUlaunchConfig())
        config.hStream = stream
        if self.source.starts_early:
            early = driver.CUlaunchAttribute()
            names = driver.CUlaunchAttributeID
            early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return config

    def _sized(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = self.source.groups, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.source.lanes, 1, 1
        launch.sharedMemBytes = self._shared_bytes
        return launch


def _remembered(recent: dict[Any, Value], key: Any, value: Value) -> Value:
    if len(recent) >= _RECENT_CALLS:
        recent.clear()
    recent[key] = value
    return value


@functools.cache
def _encoder() -> Any:
    """The bindings' own wrapper puts the map inside a Python object, where it is not aligned."""
    found = call(driver.cuGetProcAddress, b"cuTensorMapEncodeTiled", _MAP_VERSION, 0)
    number, pointer = ctypes.c_int, ctypes.c_void_p
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(found)


def _encode(parameter: Parameter, layout: Any, start: int) -> Array:
    """`layout` says how Triton keeps the box in shared memory."""

    def listed(kind: Any, values: Sequence[int]) -> Any:
        return (kind * len(values))(*values)

    spec = parameter.tensor_map
    assert spec
    raw = np.empty(2 * _MAP_BYTES, np.uint8)
    encoded = raw[-address(raw) % _MAP_BYTES :][:_MAP_BYTES]
    dtype = _MAP_TYPES["tf32" if spec.rounds_to_tf32 else parameter.dtype]
    box = zip(layout["block_size"][::-1], spec.steps, strict=True)
    status = _encoder()(
        address(encoded),
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
        len(spec.shape),
        start,
        listed(ctypes.c_uint64, spec.shape),
        listed(ctypes.c_uint64, [step * itemsize(parameter.dtype) for step in spec.strides[1:]]),
        listed(ctypes.c_uint32, [side * step for side, step in box]),
        listed(ctypes.c_uint32, spec.steps),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        layout["swizzle"],
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros outside
    )
    if status:
        raise _error("cuTensorMapEncodeTiled", driver.CUresult(status))
    return encoded
