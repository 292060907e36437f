"""Running a GPU conf: `Execution`'s counterpart, for arrays on the host or on the device.

A kernel takes dense, aligned arrays of the types that it was written for. Any other is copied.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from primdispatch.arrays.blocked import BlockedData, converted
from primdispatch.core.problem import Layout, Problem
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.dispatch.constants import AS_PLANNED, Constants, Values
from primdispatch.dispatch.prepared import Prepared
from primdispatch.gpu import strides as geometry
from primdispatch.gpu.arrays import DeviceArray, on_host
from primdispatch.gpu.conf import GpuConf
from primdispatch.gpu.device import Buffer, Device, Queue, open_device
from primdispatch.gpu.layer import STORED_ORDER
from primdispatch.gpu.packing import packed_on_device

_EVERYTHING = (slice(None),) * 4


class _Form(NamedTuple):
    """What a kernel expects of one array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], dtype: str, layout: Layout = Layout.CHANNELS_LAST
    ) -> "_Form":
        kind, order = NUMPY_DTYPES[dtype], STORED_ORDER[layout]
        return cls(shape, kind, order, geometry.dense(shape, kind.itemsize, order))

    def stored(self, array: Any) -> Array:
        """A host array's values in this form, as contiguous memory."""
        values = array[_EVERYTHING] if isinstance(array, BlockedData) else array
        values = converted(_with_five_axes(values), self.dtype)
        return np.ascontiguousarray(np.broadcast_to(values, self.shape).transpose(self.order))


def _with_five_axes(array: Any) -> Any:
    return array if array.ndim == 5 else array.reshape(1, 1, 1, 1, array.size)


class GpuExecution:
    """It holds no weights, and any number of threads may call it at once."""

    isa = None

    def __init__(self, p: Problem, conf: GpuConf, attr: Attr) -> None:
        assert attr.engine
        self.problem, self.conf, layer = p, conf, conf.layer
        self.packing = Prepared.of(p, conf.packing)
        self.scratch_bytes = conf.staging_bytes(p)
        self._engine = attr.engine
        self._src = _Form.of((p.batch, *p.in_size, p.in_channels), p.src.dtype, layer.src_layout)
        self._dst = _Form.of((*p.extent, p.out_channels), p.dst.dtype, layer.dst_layout)
        scalar, channels = (1, 1, 1, 1, 1), (1, 1, 1, 1, p.out_channels)
        self._bias = _Form.of(channels, p.bias_dtype)
        shapes = {"scalar": scalar, "channel": channels, "full": self._dst.shape}
        self._operands = {
            f"operand{at}": _Form.of(shapes[step.source], step.dtype or "f32", layer.dst_layout)
            for at, step in enumerate(p.operand_steps)
        }
        if p.has_src_zero_point:
            self._operands["zero_point"] = _Form.of(scalar, "f32")
        self._constants = Constants(p, attr, self._kept)
        self._adds_to_bias = attr.dst_zero_point is not None and not p.steps
        if p.batch:
            program = conf.program()
            self._kernel = self._device.load(program)
            self._parameters = [parameter.name for parameter in program.parameters]

    @property
    def _device(self) -> Device:
        """Asked for each time, since a forked child may not use it."""
        return open_device(self._engine)

    def shortcut(self, *_: Any) -> None:
        """Host arrays must be copied anyway."""

    def pack(self, weights: Array) -> Array:
        return self._kept(self._packed_on_host(weights))

    def keep(self, bias: Array | None) -> Array | None:
        """A plan's bias, on the device and as the kernel reads it."""
        if bias is None or self._adds_to_bias or not bias.size:
            return bias
        late = (step.dtype for step in self.problem.steps if step.constant == "bias")
        dtype = NUMPY_DTYPES[next(late, self.problem.bias_dtype) or "f32"]
        return self._kept(np.ascontiguousarray(_with_five_axes(converted(bias, dtype))))

    def run_unpacked(
        self,
        src: Any,
        weights: Any,
        bias: Any,
        dst: Any,
        operands: Sequence[Any],
        values: Values = AS_PLANNED,
        as_described: bool = False,
    ) -> None:
        if not self.problem.batch:
            return
        if isinstance(weights, DeviceArray) and weights.size and not self.packing.zero_points:
            prepared: Any = self.packing.for_executor(cast(Any, weights))
            packed: Any = packed_on_device(self.conf.packing, prepared)
        else:
            packed = self._packed_on_host(on_host(weights))
        self.run(src, packed, bias, dst, operands, values)

    def run(
        self,
        src: Any,
        packed: Any,
        bias: Any,
        dst: Any,
        operands: Sequence[Any],
        values: Values = AS_PLANNED,
    ) -> None:
        """Data and operands are indexed (n, d, h, w, c); operands may have axes of size 1."""
        if not self.problem.batch:
            return
        if self._constants.any:
            bias = on_host(bias) if self._adds_to_bias else bias
            bias, operands = self._constants.among(bias, operands, values)
        arrays = (src, dst, packed, bias, *operands)
        callers = [array for array in arrays if type(array) is DeviceArray and array.queue]
        queue = callers[0].queue if callers else self._device.queue()
        others = [array.queue for array in callers if array.queue.stream != queue.stream]
        for other in others:
            queue.wait_for(other)

        buffers = {"src": self._fetch(queue, src, self._src)}
        buffers["weights"] = (
            packed.buffer if type(packed) is DeviceArray else queue.upload(packed.reshape(-1))
        )
        if bias is not None:
            buffers["bias"] = self._fetch(queue, bias, self._bias)
        for (name, form), operand in zip(self._operands.items(), operands, strict=True):
            buffers[name] = self._fetch(queue, operand, form)
        if type(dst) is DeviceArray:
            callers.remove(dst)
        self._launch(queue, buffers, dst, callers)
        for other in others:
            other.wait_for(queue)

    def weights_gradient(self, src: Any, diff_dst: Any) -> Array:
        raise AssertionError("every GPU entry refuses it")

    def rehearsal(
        self, src: Any, weights: Array, bias: Array | None, dst: Any, operands: Sequence[Array]
    ) -> Callable[[], None]:
        """A call to be timed. Its data stays on the device, in the caller's layout."""
        queue, packed, kept = self._device.queue(), self.pack(weights), self.keep(bias)

        def uploaded(array: Any) -> DeviceArray:
            values = (array[_EVERYTHING] if isinstance(array, BlockedData) else array).copy("K")
            buffer = queue.upload(values.ravel("K"))
            return DeviceArray(queue, buffer, values.shape, values.dtype, values.strides)

        source, target, *others = map(uploaded, (src, dst, *operands))

        def call() -> None:
            self.run(source, packed, kept, target, others)
            queue.finish()

        return call

    def _launch(
        self, queue: Queue, buffers: dict[str, Buffer], dst: Any, inputs: list[DeviceArray]
    ) -> None:
        form = self._dst
        in_place = (
            type(dst) is DeviceArray
            and dst.is_like(form.dtype, form.strides)
            and not any(map(dst.overlaps, inputs))
        )
        if in_place:
            result = dst
        else:
            result = DeviceArray.empty(queue, form.shape, form.dtype, form.strides)
            if self.problem.reads_dst and type(dst) is DeviceArray:
                result[...] = dst
            elif self.problem.reads_dst:
                result.buffer = queue.upload(form.stored(dst))
        buffers["dst"] = result.buffer
        queue.launch(self._kernel, [buffers[name] for name in self._parameters])
        if in_place:
            return
        if type(dst) is DeviceArray:
            dst.on(queue)[...] = result
        elif type(dst) is np.ndarray and dst.transpose(form.order).flags.c_contiguous:
            queue.download(result.buffer, dst.transpose(form.order))
        else:
            dst[_EVERYTHING] = result.to_host()

    def _fetch(self, queue: Queue, array: Any, form: _Form) -> Buffer:
        if type(array) is not DeviceArray:
            return queue.upload(form.stored(array))
        if array.shape != form.shape:
            array = _with_five_axes(array).broadcast_to(form.shape)
        if not array.is_like(form.dtype, form.strides):
            array = array.on(queue).copied(form.dtype, form.strides)
        return cast(Buffer, array.buffer)

    def _kept(self, array: Array) -> Array:
        """It belongs to no queue."""
        buffer = self._device.keep(array)
        kept = DeviceArray(cast(Queue, None), buffer, array.shape, array.dtype, array.strides)
        return cast(Array, kept)

    def _packed_on_host(self, weights: Array) -> Array:
        packed = np.empty(self.packing.size, NUMPY_DTYPES[self.packing.dtype])
        self.packing.pack(weights, packed, 1)
        return packed
