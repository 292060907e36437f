"""The native thread pool, and the jobs that run on it."""

import ctypes
import os
import struct
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primdispatch.arrays.buffers import address, borrow, give_back
from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import host_isas
from primdispatch.host.lru import fork_safe_lock
from primdispatch.jit import pool_code as code
from primdispatch.jit.cache import Spec, kernel_for
from primdispatch.jit.openmp import caller

# Python sees Ctrl-C only between launches. A longer job is cut into slices, by the clock.
_FLOPS_PER_LAUNCH_AND_THREAD = 4e9
_SLICE_SECONDS = 0.1
_MAX_TASKS_PER_LAUNCH = (1 << code.TASK_BITS) - 1
_NO_SCRATCH = np.empty(0, np.uint8)
_THREE_WORDS = struct.Struct("3Q").pack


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
        self._words: Array = _immortal(code.new_pool())
        self.address = address(self._words)
        self.threads = 0  # with the caller; 0 until the first job
        self.launch: Callable[[bytes], None]

    def grow(self, threads: int) -> None:
        isa = host_isas()[-1]
        # Compiling takes other locks, so it comes before this one.
        launch = kernel_for(code.Launch(isa))
        worker = kernel_for(code.Worker(isa)) if threads > 1 else launch
        with _lock:
            if not self.threads:
                self.launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_immortal(launch).address)
                self._prepare()
            while self.threads < threads:
                self._start_worker(_immortal(worker).address)

    def forget(self) -> None:
        """The child of a `fork` has none of the workers, nor the callers that were using them."""
        self._words[: code.FIRST_SLOT + self.threads * code.SLOT_WORDS] = 0
        self.threads = 0

    def _prepare(self) -> None:
        self._words[code.HELD_LOCK] = _held_lock()
        for word, name in (
            (code.ACQUIRE, "PyThread_acquire_lock"),
            (code.RELEASE, "PyThread_release_lock"),
            (code.ACQUIRE_TIMED, "PyThread_acquire_lock_timed"),
        ):
            self._words[word] = ctypes.cast(_python_api(name, None), ctypes.c_void_p).value
        self.threads = 1

    def _start_worker(self, function: int) -> None:
        slot = self._words[code.FIRST_SLOT + self.threads * code.SLOT_WORDS :]
        slot[code.LOCK] = _held_lock()
        slot[code.OWN_POOL], slot[code.OWN_INDEX] = self.address, self.threads
        start = _python_api("PyThread_start_new_thread", ctypes.c_long, *[ctypes.c_void_p] * 2)
        if start(function, address(slot)) == -1:
            raise RuntimeError(f"cannot start thread {self.threads + 1}; pass a lower `threads`")
        self.threads += 1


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
    """A kernel with its integer arguments, to be run on arrays."""

    def __init__(
        self,
        spec: Spec,
        values: Mapping[str, int],
        *,
        tasks: int,
        threads: int,
        task_bytes: int = 0,
        flops: float = 0,
        reversible: bool = False,
    ) -> None:
        self._kernel = kernel_for(spec)
        self._named = np.array([values[name] for name in self._kernel.names], np.int64)
        self._threads = threads = max(1, min(threads, tasks))
        fitting = int(tasks * threads * _FLOPS_PER_LAUNCH_AND_THREAD / max(flops, 1))
        step = min(max(1, fitting // threads) * threads, _MAX_TASKS_PER_LAUNCH)
        code_words = (_pool.address, self._kernel.address)
        rest = (threads, round_up(task_bytes, CACHE_LINE) // 4, reversible, address(self._named))
        self._head: Callable[[int, int], bytes] = lambda *run: _words(*code_words, *run, *rest)
        self._tasks, self._step = tasks, step
        self._whole = self._head(0, tasks) if 0 < tasks <= step else None
        if _pool.threads < threads and not caller.runtime:
            _pool.grow(threads)

    def __call__(self, *arrays: Array | None) -> None:
        self.with_scratch(_NO_SCRATCH, *arrays)

    def with_scratch(self, *arrays: Array | None) -> None:
        """The first array is the scratch."""
        self._launch(_words(*map(id, arrays)))

    def bound(self, scratch_bytes: int, *others: Array | None) -> Callable[[Array, Array], None]:
        """The quickest way to run it again and again, with only the first two arrays changing."""
        tail, launch = _words(*map(id, others)), self._launch

        def run(first: Array, second: Array, _alive: object = others) -> None:
            if scratch_bytes:
                scratch = borrow(scratch_bytes)
                launch(_THREE_WORDS(id(scratch), id(first), id(second)) + tail)
                give_back(scratch)
            else:
                launch(_THREE_WORDS(id(_NO_SCRATCH), id(first), id(second)) + tail)

        return run

    def _launch(self, arrays: bytes) -> None:
        launch: Callable[[bytes], None]
        if self._threads > 1 and caller.runtime:
            launch = caller.team(caller.runtime).launch
        else:
            if _pool.threads < self._threads:
                _pool.grow(self._threads)
            launch = _pool.launch
        if self._whole:
            launch(self._whole + arrays)
            return
        first, each = 0, self._step / self._threads / 8  # it may run far below the peak
        while left := min(self._tasks - first, _MAX_TASKS_PER_LAUNCH):
            each, started = max(1, int(each)), time.perf_counter()
            launch(self._head(first, count := min(each * self._threads, left)) + arrays)
            first += count
            each *= _SLICE_SECONDS / max(time.perf_counter() - started, _SLICE_SECONDS / 8)


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)
