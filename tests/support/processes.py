"""Running code in a fresh interpreter, and watching this one's memory."""

import gc
import subprocess
import sys
import textwrap
import tracemalloc

from primdispatch.backends.numpy import buffers


def run_python(code):
    """What the code prints. It must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def traced(function):
    """The bytes that it leaves allocated, and its peak."""
    buffers.SHARED.idle.clear()  # scratch that earlier calls left would hide this one's
    tracemalloc.start()
    try:
        function()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
