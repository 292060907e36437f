"""Arrays in device memory, with as much of NumPy's interface as it takes to view and copy them."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from primdispatch.desc.dtypes import Array, type_name
from primdispatch.gpu import strides as geometry
from primdispatch.gpu.c_writer import ALIGNMENT, TYPES
from primdispatch.gpu.device import Buffer, Queue
from primdispatch.gpu.program import Kernel
from primdispatch.gpu.rearrange import Digit, Rearrange
from primdispatch.host.lru import ByteLru

Shape = tuple[int, ...]

_KERNEL_BYTES = 64 << 10
_copy_kernels: ByteLru[Any] = ByteLru(8 << 20)


class DeviceArray:
    """A view of a buffer. Strides are in bytes. Work on it goes to `queue`."""

    __slots__ = ("__weakref__", "buffer", "dtype", "queue", "shape", "strides")

    def __init__(
        self, queue: Queue, buffer: Buffer, shape: Shape, dtype: np.dtype[Any], strides: Shape
    ) -> None:
        self.queue, self.buffer, self.dtype = queue, buffer, dtype
        self.shape, self.strides = shape, strides

    @classmethod
    def empty(
        cls, queue: Queue, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None
    ) -> Self:
        """`strides` must be dense, in some order of the axes."""
        buffer = queue.allocate(max(1, math.prod(shape)) * dtype.itemsize)
        return cls(queue, buffer, shape, dtype, strides or geometry.dense(shape, dtype.itemsize))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def viewed(self, shape: Shape, strides: Shape) -> "DeviceArray":
        return DeviceArray(self.queue, self.buffer, shape, self.dtype, strides)

    def on(self, queue: Queue) -> "DeviceArray":
        return DeviceArray(queue, self.buffer, self.shape, self.dtype, self.strides)

    def __getitem__(self, index: tuple[Any, ...]) -> "DeviceArray":
        """Only adds axes: the index holds None, and `:` or `...`."""
        if None not in index:
            return self
        shape, strides = list(self.shape), list(self.strides)
        skipped = 0
        for at, entry in enumerate(index):
            if entry is Ellipsis:
                skipped = self.ndim + index.count(None) - len(index)
            elif entry is None:
                shape.insert(at + skipped, 1)
                strides.insert(at + skipped, 0)
        return self.viewed(tuple(shape), tuple(strides))

    def transpose(self, order: Sequence[int]) -> "DeviceArray":
        return self.viewed(*geometry.transposed(self.shape, self.strides, tuple(order)))

    def swapaxes(self, a: int, b: int) -> "DeviceArray":
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def reshape(self, *sizes: Any) -> "DeviceArray":
        """A view where the strides allow one, and else a copy."""
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        strides = geometry.reshaped(self.shape, self.strides, shape)
        if strides is None:
            return self.copied().viewed(shape, geometry.dense(shape, self.itemsize))
        return self.viewed(shape, strides)

    def broadcast_to(self, shape: Shape) -> "DeviceArray":
        own = self[(None,) * (len(shape) - self.ndim)]
        strides = (step * (n > 1) for n, step in zip(own.shape, own.strides, strict=True))
        return self.viewed(shape, tuple(strides))

    def overlaps(self, other: "DeviceArray") -> bool:
        """By their bounds. OpenCL has no addresses, and only buffers of our own."""
        if not self.buffer.address:
            return self.buffer is other.buffer
        low, high = geometry.bounds(self.shape, self.strides, self.itemsize)
        others = geometry.bounds(other.shape, other.strides, other.itemsize)
        apart = other.buffer.address - self.buffer.address
        return low < others[1] + apart and others[0] + apart < high

    def is_like(self, dtype: np.dtype[Any], strides: Shape) -> bool:
        """Whether a kernel that expects this type and these strides can take the buffer."""
        return (
            self.dtype == dtype
            and not self.buffer.address % ALIGNMENT
            and geometry.agree(self.shape, self.strides, strides)
        )

    def astype(self, dtype: np.dtype[Any], copy: bool = False) -> "DeviceArray":
        return self.copied(dtype)

    def copied(
        self, dtype: np.dtype[Any] | None = None, strides: Shape | None = None
    ) -> "DeviceArray":
        result = DeviceArray.empty(self.queue, self.shape, dtype or self.dtype, strides)
        result[...] = self
        return result

    def __setitem__(self, everything: Any, source: "DeviceArray") -> None:
        sizes = enumerate(zip(self.shape, self.strides, strict=True))
        digits = tuple(Digit(axis, n, 1, step // self.itemsize) for axis, (n, step) in sizes)
        if self.size:
            launch(self.queue, source.rearrangement(digits, self), source, self)

    def rearrangement(self, digits: tuple[Digit, ...], target: "DeviceArray") -> Rearrange:
        """The kernel that copies each element to where the digits of its index say."""
        return Rearrange(
            self.shape,
            tuple(step // self.itemsize for step in self.strides),
            str(_stored_type(self.dtype)),
            digits,
            str(_stored_type(target.dtype)),
            (not self.buffer.address % ALIGNMENT, not target.buffer.address % ALIGNMENT),
            target.queue.device.gpu.lanes(256),
        )

    def to_host(self) -> Array:
        """Waits for the values. It copies all the memory that they are spread over."""
        low, high = geometry.bounds(self.shape, self.strides, self.itemsize)
        if not self.size:
            return np.empty(self.shape, self.dtype)
        stored = np.empty(high - low, np.uint8)
        self.queue.download(self.buffer._replace(address=self.buffer.address + low), stored)
        return np.ndarray(self.shape, self.dtype, stored, -low, self.strides)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.broadcast_to:
            return self.broadcast_to(arguments[1])
        if function is np.atleast_1d:
            return self if self.shape else self[None,]
        if function is np.may_share_memory:
            return set(types) == {DeviceArray} and arguments[0].overlaps(arguments[1])
        return NotImplemented

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("device memory cannot be read in place")


def launch(queue: Queue, spec: Kernel, *arrays: DeviceArray) -> None:
    """Runs a kernel that copies or packs. It is compiled once for each device."""
    device = queue.device
    if (kernel := _copy_kernels.get((device.name, spec))) is None:
        kernel = device.load(spec.program(device.gpu.engine))
        _copy_kernels.put((device.name, spec), kernel, _KERNEL_BYTES)
    queue.launch(kernel, [array.buffer for array in arrays])


def _stored_type(dtype: np.dtype[Any]) -> str | None:
    return "u8" if dtype.kind == "b" else type_name(dtype)


def is_readable(dtype: np.dtype[Any]) -> bool:
    """Whether GPU kernels read this type."""
    return _stored_type(dtype) in TYPES


def on_host(array: Any) -> Any:
    return array.to_host() if isinstance(array, DeviceArray) else array
