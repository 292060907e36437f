"""The native thread pool, and the jobs that run on it."""

import ctypes
import os
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primdispatch.arrays.buffers import address
from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.desc.attr import MAX_THREADS
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import host_isas
from primdispatch.host.lru import fork_safe_lock
from primdispatch.jit import pool_code as code
from primdispatch.jit.builder import FIRST_ARRAY_WORD
from primdispatch.jit.cache import Spec, kernel_for

# Python sees Ctrl-C only between launches, so each takes about a tenth of a second at most.
_FLOPS_PER_LAUNCH_AND_THREAD = 4e9
_MAX_TASKS_PER_LAUNCH = (1 << code.TASK_BITS) - 1
_NO_SCRATCH = np.empty(0, np.uint8)


def _python_api(name: str, returns: Any, *takes: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    if not lock:
        raise MemoryError("no lock is left for a worker thread")
    _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


def _immortal(value: Any) -> Any:
    """Workers outlive the interpreter's modules, and so must their code and memory."""
    _python_api("Py_IncRef", None, ctypes.py_object)(value)
    return value


class _Pool:
    """Threads without Python state. They start when first needed, and cost nothing when idle."""

    def __init__(self) -> None:
        self.threads = 1
        self.address = 0
        self.launch: Callable[[bytes], None]
        self._words: Array

    def grow(self, threads: int) -> None:
        isa = host_isas()[-1]
        # Compiling takes other locks, so it comes before this one.
        launch, worker = kernel_for(code.Launch(isa)), kernel_for(code.Worker(isa))
        with _lock:
            if not self.address:
                self.launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_immortal(launch).address)
                self._allocate()
            while self.threads < threads:
                self._start_worker(_immortal(worker).address)

    def _allocate(self) -> None:
        raw = _immortal(np.zeros(2 * code.FIRST_SLOT + MAX_THREADS * code.SLOT_WORDS, np.uint64))
        self._words = raw[-address(raw) % (2 * CACHE_LINE) // 8 :]
        self._words[code.HELD_LOCK] = _held_lock()
        for word, name in (
            (code.ACQUIRE, "PyThread_acquire_lock"),
            (code.RELEASE, "PyThread_release_lock"),
            (code.ACQUIRE_TIMED, "PyThread_acquire_lock_timed"),
        ):
            self._words[word] = ctypes.cast(_python_api(name, None), ctypes.c_void_p).value
        self.address = address(self._words)

    def _start_worker(self, function: int) -> None:
        slot = self._words[code.FIRST_SLOT + self.threads * code.SLOT_WORDS :]
        slot[code.LOCK] = _held_lock()
        slot[code.OWN_POOL], slot[code.OWN_INDEX] = self.address, self.threads
        start = _python_api("PyThread_start_new_thread", ctypes.c_long, *[ctypes.c_void_p] * 2)
        if start(function, address(slot)) == -1:
            raise RuntimeError(f"cannot start thread {self.threads + 1}; pass a lower `threads`")
        self.threads += 1

    def forget(self) -> None:
        """The child of a `fork` has none of the workers."""
        self.threads, self.address = 1, 0


_lock = fork_safe_lock()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def float_bits(value: float) -> int:
    """A named argument for `Builder.float_arg`."""
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


def job_scratch_bytes(task_bytes: int, tasks: int, threads: int) -> int:
    return round_up(task_bytes, CACHE_LINE) * max(1, min(tasks, threads))


class Job:
    """A kernel with its integer arguments. Calling it runs every task on the given arrays."""

    def __init__(
        self,
        spec: Spec,
        values: Mapping[str, int],
        *,
        tasks: int,
        threads: int,
        arrays: int,
        task_bytes: int = 0,
        flops: float = 0,
    ) -> None:
        self._kernel = kernel_for(spec)
        self._named = np.array([values[name] for name in self._kernel.names], np.int64)
        self._threads = threads = max(1, min(threads, tasks))
        self._pack = struct.Struct(f"{FIRST_ARRAY_WORD + arrays}Q").pack
        fitting = int(tasks * threads * _FLOPS_PER_LAUNCH_AND_THREAD / max(flops, 1))
        step = min(max(1, fitting // threads) * threads, _MAX_TASKS_PER_LAUNCH)
        shared = (threads, round_up(task_bytes, CACHE_LINE) // 4, address(self._named))
        self._launches = [
            (self._kernel.address, first, min(step, tasks - first), *shared)
            for first in range(0, tasks, step)
        ]
        if _pool.threads < threads or not _pool.address:
            _pool.grow(threads)

    def __call__(self, *arrays: Array | None, scratch: Array = _NO_SCRATCH) -> None:
        if _pool.threads < self._threads or not _pool.address:
            _pool.grow(self._threads)
        for launch in self._launches:
            _pool.launch(self._pack(_pool.address, *launch, id(scratch), *map(id, arrays)))
