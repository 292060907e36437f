"""Python threads that share the bands of a NumPy executor, whose calls release the GIL."""

import os
import threading
from collections.abc import Callable

import numpy as np


class _Helper:
    """Bare locks hand the work over: a queue and a future cost a tenth of a typical layer."""

    def __init__(self) -> None:
        self.job: Callable[[int], None] | None = None
        self.index = 0
        self.wanted, self.done = threading.Lock(), threading.Lock()
        self.wanted.acquire()
        self.done.acquire()
        threading.Thread(target=self._serve, name="primdispatch", daemon=True).start()

    def _serve(self) -> None:
        np.seterr(all="ignore")
        while self.wanted.acquire():
            if self.job:
                self.job(self.index)
            self.job = None
            self.done.release()


_idle: list[_Helper] = []
_in_use = threading.Lock()


def share(work: Callable[[int, int], None], count: int, threads: int) -> None:
    """Call `work(thread, item)` for each item. While another caller has the helpers, alone."""
    items = iter(range(count))
    errors: list[BaseException] = []

    def drain(thread: int) -> None:
        try:
            for item in items:
                if errors:
                    break
                work(thread, item)
        except BaseException as error:
            errors.append(error)

    if threads > 1 and _in_use.acquire(blocking=False):
        try:
            # One that is lost to Ctrl-C in the middle of a handover never comes back.
            helpers = [_idle.pop() if _idle else _Helper() for _ in range(1, threads)]
            for index, helper in enumerate(helpers, start=1):
                helper.job, helper.index = drain, index
                helper.wanted.release()
            drain(0)
            for helper in helpers:
                helper.done.acquire()
            _idle.extend(helpers)
        finally:
            _in_use.release()
    else:
        drain(0)
    if errors:
        raise errors[0]


def _forget_helpers() -> None:
    global _in_use
    _in_use = threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
