"""Arrays right against pages that must not be touched. A stray access ends the process."""

import ctypes
import functools
import itertools
import mmap
import sys

import numpy as np

from support import other_layers
from support.cases import typical
from support.layers import is_integer
from support.operations import Product

_SIZES = ((1, 5), (1, 6), (5, 5), (3, 67))  # below, at and above the tiles of pixels


def fenced(values, at_end):
    """A dense copy that starts where a protected page ends, or ends where one starts."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    room = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (memory.ctypes.data, memory.ctypes.data + page + room):
        assert protect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    start = page + at_end * (room - values.nbytes)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def check_against_fences(entry, of, dtype, counts):
    """In single calls, which read the caller's own weights. `counts` are of channels."""
    for channels, size in itertools.product(counts, _SIZES):
        case = typical(entry, channels, size, of).but(dtype=dtype, planned=False)
        if dtype != "float32":  # narrow loads of an operand and of the destination
            case = case.but(post_ops=(("add", "full", dtype), "sum"))
        if is_integer(dtype):
            case = case.but(scales="channel", zero_points="data", dst_dtype=dtype)
        if of is Product:
            other = case.but(views=("dense", "transposed", "dense"))
        else:
            other = case.but(channels_last=not case.channels_last)
        for each, at_end in itertools.product((case, other), (False, True)):
            print(entry, each, f"{at_end=}", file=sys.stderr)  # the last line names a crash
            each.check(place=functools.partial(fenced, at_end=at_end), impl=entry)


def check_other_layers(dtype, counts):
    for channels, at_end in itertools.product(counts, (False, True)):
        other_layers.check(channels, dtype, functools.partial(fenced, at_end=at_end))
