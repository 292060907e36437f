"""The one owner of the BLAS thread limit, which is process-wide."""

import functools
import os
from typing import Any

from threadpoolctl import ThreadpoolController

from primdispatch.host.isa import host_isas
from primdispatch.host.lru import fork_safe_lock

_lock = fork_safe_lock()
_wanted: dict[object, int] = {}  # the limit of each caller inside
_original: list[int] = []
_current: list[int] = []


SMALL_PRODUCT = 1_000_000
_MOST_OWN_THREADS = 8  # more would queue for the GIL


def small_product_limit(threads: int) -> int:
    """Where many small products on our own threads beat a large one on BLAS's, their size; else 0.

    OpenBLAS has kernels for them on AVX-512. The choice holds for all layers, because BLAS's
    threads go on spinning after a call, in the way of ours.
    """
    has_kernels = any(isa.name == "avx512" for isa in host_isas())
    return SMALL_PRODUCT if has_kernels and threads <= _MOST_OWN_THREADS else 0


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _apply() -> None:
    """Ctrl-C may come between any two lines; running it again puts all right."""
    if _wanted and not _original:
        _original[:] = _current[:] = [library.get_num_threads() for library in _libraries()]
    limits = [min(_wanted.values())] * len(_original) if _wanted else _original
    if limits and limits != _current:
        _current.clear()
        for library, limit in zip(_libraries(), limits, strict=True):
            library.set_num_threads(limit)
            # Since 3.8, threadpoolctl ignores all other threads until the one that set it lets go.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()
        _current[:] = limits
    if not _wanted:
        _original.clear()


class blas_threads:
    """Concurrent callers get the lowest of their limits; the last one out restores the original.

    Ctrl-C can cut entering or leaving short, so a caller that sees it calls `release` once more.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def __enter__(self) -> None:
        with _lock:
            _wanted[self] = self._limit
            _apply()

    def release(self, *exception: object) -> None:
        with _lock:
            _wanted.pop(self, None)
            _apply()

    __exit__ = release


def _forget_other_threads() -> None:
    if _wanted:
        _wanted.clear()
        _apply()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
