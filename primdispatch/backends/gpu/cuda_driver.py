"""The calls of CUDA's driver that load and launch a cubin. CuPy binds no tensor maps."""

import ctypes
import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from primdispatch.backends.gpu.source import KernelSource, Parameter
from primdispatch.core.types import itemsize

_OUT_OF_MEMORY = 2
_EVENT_WITHOUT_TIMING = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_MAP_TYPES = {"f16": 6, "f32": 7, "bf16": 9, "tf32": 11}
_MAP_BYTES, _MAP_ALIGNMENT, _L2_PROMOTION_128 = 128, 64, 2
_RECENT_CALLS = 32  # allocators hand out the same few addresses, and tensor maps are slow to make

Handle = ctypes.c_void_p


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", Handle),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_EARLY_START = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA's {name} failed: {(text.value or b'').decode()} (error {status})")


def _created(name: str, *arguments: Any) -> Handle:
    handle = Handle()
    call(name, ctypes.byref(handle), *arguments)
    return handle


class Context:
    """A device's primary context, which CuPy and PyTorch use too. It is current inside `with`."""

    def __init__(self, number: int) -> None:
        call("cuInit", 0)
        self._handle = _created("cuDevicePrimaryCtxRetain", number)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", ctypes.byref(Handle()))


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call("cuStreamIsCapturing", Handle(stream), ctypes.byref(status))
    return bool(status.value)


def order_streams(first: int, second: int) -> None:
    event = _created("cuEventCreate", _EVENT_WITHOUT_TIMING)
    call("cuEventRecord", event, Handle(first))
    call("cuStreamWaitEvent", Handle(second), event, 0)
    call("cuEventDestroy_v2", event)


class Function:
    """A loaded kernel. `metadata` is Triton's, if Triton compiled it."""

    def __init__(self, context: Context, source: KernelSource, cubin: bytes, metadata: Any) -> None:
        self._context, self._source = context, source
        self._shared_bytes = metadata.shared if metadata else 0
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        self._layouts = [p.tensor_map and next(maps) for p in source.parameters]
        self._spare = [0, 0] if metadata else []  # Triton's two scratch pointers
        self._recent: dict[Hashable, tuple[Any, ...]] = {}
        with context:
            self.module = _created("cuModuleLoadData", cubin)
            self._function = _created("cuModuleGetFunction", self.module, source.name.encode())
            call(
                "cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes
            )

    def launch(self, stream: int, addresses: tuple[int, ...]) -> None:
        with self._context:
            key = (stream, addresses)
            config, pointers, _alive = self._recent.get(key) or self._prepare(stream, addresses)
            call("cuLaunchKernelEx", config, self._function, pointers, None)

    def _prepare(self, stream: int, addresses: tuple[int, ...]) -> tuple[Any, ...]:
        source = self._source
        grid, block = (source.groups, 1, 1), (source.lanes, 1, 1)
        config = _Launch(grid, block, self._shared_bytes, stream, _EARLY_START, source.starts_early)
        values: list[Any] = []
        for parameter, layout, address in zip(
            self._source.parameters, self._layouts, addresses, strict=True
        ):
            if parameter.tensor_map:
                values.append(_encode(parameter, layout, address))
                values += map(ctypes.c_int32, parameter.tensor_map.shape[::-1])
                values += map(ctypes.c_int64, parameter.tensor_map.strides[::-1])
            else:
                values.append(Handle(address))
        values += map(Handle, self._spare)
        pointers = (Handle * len(values))(*map(ctypes.addressof, values))
        if len(self._recent) >= _RECENT_CALLS:
            self._recent.clear()
        prepared = self._recent[stream, addresses] = (ctypes.byref(config), pointers, values)
        return prepared


def _encode(parameter: Parameter, layout: Any, address: int) -> Any:
    """`layout` says how Triton keeps the box in shared memory."""

    def listed(kind: Any, values: Sequence[int]) -> Any:
        return (kind * len(values))(*values)

    spec = parameter.tensor_map
    assert spec
    raw = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(raw, -ctypes.addressof(raw) % _MAP_ALIGNMENT)
    box = zip(layout["block_size"][::-1], spec.steps, strict=True)
    call(
        "cuTensorMapEncodeTiled",
        encoded,
        _MAP_TYPES["tf32" if spec.rounds_to_tf32 else parameter.dtype],
        len(spec.shape),
        Handle(address),
        listed(ctypes.c_uint64, spec.shape),
        listed(ctypes.c_uint64, [step * itemsize(parameter.dtype) for step in spec.strides[1:]]),
        listed(ctypes.c_uint32, [side * step for side, step in box]),
        listed(ctypes.c_uint32, spec.steps),
        0,  # not interleaved
        layout["swizzle"],
        _L2_PROMOTION_128,
        0,  # zeros outside
    )
    return encoded
