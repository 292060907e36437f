"""Generated code with its arrays right against pages that must not be touched."""

import sys

import pytest
from cases import RUNNABLE, is_generated
from processes import run_python

_SCRIPT = """
    import ctypes, mmap, sys
    import numpy as np
    sys.path[:0] = {path!r}
    import oracle, primdispatch as pdx
    from cases import assert_close, typical

    libc = ctypes.CDLL(None)

    def fenced(values, at_end):
        page = mmap.PAGESIZE
        room = -(-values.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for fence in (memory.ctypes.data, memory.ctypes.data + page + room):
            assert libc.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
        start = page + at_end * (room - values.nbytes)
        array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    for entry in {entries!r}:
        for channels, size in ((7, (5, 5)), (17, (5, 5)), (64, (5, 5)), (20, (3, 67))):
            case = typical(entry, channels, size)
            x, w, b = case.data()
            window = dict(padding=case.padding, groups=case.groups)
            expected = oracle.conv(x, w, b, **window)
            for layout, order in (("nchw", (0, 1, 2, 3)), ("nhwc", (0, 2, 3, 1))):
                for at_end in (False, True):
                    out = fenced(np.zeros(expected.shape, "float32").transpose(order), at_end)
                    arrays = (fenced(a, at_end) for a in (x.transpose(order), w, b))
                    pdx.conv(*arrays, out=out, layout=layout, impl=entry, **window)
                    assert_close(out, expected.transpose(order))
        print(entry)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_no_kernel_reaches_past_an_array():
    generated = [entry for entry in RUNNABLE if is_generated(entry)]
    if not generated:
        pytest.skip("no generated code can run here")
    assert run_python(_SCRIPT.format(path=sys.path, entries=generated)).split() == generated
