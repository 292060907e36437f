"""The one owner of the BLAS thread limit, which is process-wide."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

from primdispatch.host.lru import fork_safe_lock

_lock = fork_safe_lock()
_wanted: list[int] = []  # one limit for each caller inside
_original: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _apply() -> None:
    for library, original in zip(_libraries(), _original, strict=True):
        threads = min(_wanted, default=original)
        if library.num_threads != threads:
            library.set_num_threads(threads)


@contextlib.contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    """Concurrent callers get the lowest of their limits; the last one out restores the original."""
    with _lock:
        if not _wanted:
            _original[:] = [library.num_threads for library in _libraries()]
        _wanted.append(limit)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _wanted.remove(limit)
            _apply()


def _forget_other_threads() -> None:
    if _wanted:
        _wanted.clear()
        _apply()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
