"""oneDNN's forward convolution and deconvolution, through version 3 of its C API."""

import ctypes
import enum
import functools
import os

import numpy as np

import primdispatch as pdx

# The constants of dnnl_types.h and dnnl_common_types.h.
TYPES = {np.float32: 3, np.int32: 4, np.int8: 5, np.uint8: 6}
ENGINE_CPU = STREAM_IN_ORDER = FORMAT_ANY = 1
FORWARD_INFERENCE, CONVOLUTION_AUTO, DECONVOLUTION_DIRECT = 96, 3, 10
QUERY_WEIGHTS_MD = 131
MAX_DIMS = 12
MEMORY_ALLOCATE = ctypes.c_void_p(-1)
Handle = ctypes.c_void_p


class Role(enum.IntEnum):
    SRC = 1
    DST = 17
    WEIGHTS = 33
    BIAS = 41


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", Handle))


def dims(values) -> ctypes.Array:
    return (ctypes.c_int64 * MAX_DIMS)(*values)


class Convolution:
    """A primitive bound to memory of oneDNN's own, which is aligned, and filled from the arrays.

    The data keeps the arrays' strides. oneDNN picks the weights' layout.
    """

    def __init__(self, desc: pdx.ConvDesc | pdx.DeconvDesc, src, weights, bias, dst) -> None:
        self.library = ctypes.CDLL(os.environ["DNNL_LIB"])
        self.library.dnnl_primitive_desc_query_md.restype = Handle
        self.engine = self.create("engine", ENGINE_CPU, ctypes.c_size_t(0))
        self.stream = self.create("stream", self.engine, STREAM_IN_ORDER)
        self.dst = dst

        arrays = {Role.SRC: src, Role.WEIGHTS: weights, Role.BIAS: bias, Role.DST: dst}
        arrays = {role: array for role, array in arrays.items() if array is not None}
        self.layouts = {role: self.describe(array) for role, array in arrays.items()}
        head = weights.ndim, dims(weights.shape), TYPES[weights.dtype.type]
        self.layouts[Role.WEIGHTS] = self.call("memory_desc_create_with_tag", *head, FORMAT_ANY)
        chosen = self.choose(desc)
        packed = self.library.dnnl_primitive_desc_query_md(chosen, QUERY_WEIGHTS_MD, 0)
        self.layouts[Role.WEIGHTS] = Handle(packed)

        self.memories = {}
        for role, array in arrays.items():
            layout = self.layouts[role]
            self.memories[role] = self.create("memory", layout, self.engine, MEMORY_ALLOCATE)
            self.reorder(self.view(array), (layout, self.memories[role]))
        self.execute = self.bind(chosen, self.memories)

    def result(self) -> np.ndarray:
        self.reorder((self.layouts[Role.DST], self.memories[Role.DST]), self.view(self.dst))
        return self.dst

    def choose(self, desc: pdx.ConvDesc | pdx.DeconvDesc) -> Handle:
        if isinstance(desc, pdx.DeconvDesc):
            kind, algorithm = "deconvolution", DECONVOLUTION_DIRECT
        else:
            kind, algorithm = "convolution", CONVOLUTION_AUTO
        layouts = map(self.layouts.get, (Role.SRC, Role.WEIGHTS, Role.BIAS, Role.DST))
        window = map(dims, (desc.strides, desc.dilates, desc.padding_l, desc.padding_r))
        head = self.engine, FORWARD_INFERENCE, algorithm
        return self.create(f"{kind}_forward_primitive_desc", *head, *layouts, *window, None)

    def describe(self, array: np.ndarray) -> Handle:
        strides = dims(stride // array.itemsize for stride in array.strides)
        head = array.ndim, dims(array.shape), TYPES[array.dtype.type]
        return self.call("memory_desc_create_with_strides", *head, strides)

    def view(self, array: np.ndarray) -> tuple[Handle, Handle]:
        """The array's layout, and a memory object over its data."""
        layout = self.describe(array)
        return layout, self.create("memory", layout, self.engine, Handle(array.ctypes.data))

    def reorder(self, source: tuple[Handle, Handle], target: tuple[Handle, Handle]) -> None:
        ends = source[0], self.engine, target[0], self.engine
        chosen = self.create("reorder_primitive_desc", *ends, None)
        self.bind(chosen, {Role.SRC: source[1], Role.DST: target[1]})()

    def bind(self, chosen: Handle, memories: dict[Role, Handle]) -> functools.partial:
        arguments = (Argument * len(memories))(*memories.items())
        head = self.create("primitive", chosen), self.stream, len(memories)
        return functools.partial(self.library.dnnl_primitive_execute, *head, arguments)

    def create(self, kind: str, *args) -> Handle:
        return self.call(f"{kind}_create", *args)

    def call(self, function: str, *args) -> Handle:
        made = Handle()
        status = getattr(self.library, f"dnnl_{function}")(ctypes.byref(made), *args)
        if status:
            raise RuntimeError(f"dnnl_{function} gave status {status}")
        return made
