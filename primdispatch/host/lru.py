"""The in-memory cache that kernels and primitives are kept in, and the locks of shared state."""

from __future__ import annotations

import _thread
import contextlib
import os
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class ByteLru(Generic[T]):
    """Drops the least recently used values once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._values: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with _lock:
            found = self._values.get(key)
            if found is None:
                return None
            self._values.move_to_end(key)
            return found[0]

    def put(self, key: Hashable, value: T, nbytes: int) -> None:
        dropped = []  # freed after the lock, since a value's finaliser may take other locks
        with _lock:
            if key in self._values or nbytes > self.capacity:
                return
            self._values[key] = (value, nbytes)
            self.nbytes += nbytes
            while self.nbytes > self.capacity and self._values:
                dropped.append(self._values.popitem(last=False))
                self.nbytes -= dropped[-1][1][1]

    def clear(self) -> None:
        with _lock:
            dropped, self._values, self.nbytes = self._values, OrderedDict(), 0
        dropped.clear()


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that Ctrl-C cannot leave held.

    Python 3.14 delivers signals between a built-in `__enter__` and its block. `__exit__` must stay
    built in, since every version delivers them as a Python function starts.
    """

    def __enter__(self, blocking: bool = True, timeout: float = -1) -> bool:
        try:
            return self.acquire(blocking, timeout)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it came while another thread had the lock
                self.release()
            raise


def fork_safe_lock() -> Lock:
    """A lock that `fork` takes too, so that no child inherits it from a thread that is gone."""
    lock = Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# One for all caches: what is registered with `fork` stays so for ever.
_lock = fork_safe_lock()
