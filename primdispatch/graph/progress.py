"""Telling a terminal that a first call is busy compiling."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def slow_start() -> Iterator[Callable[[float], None]]:
    """Gives a function of the share of a stage that is done. It shows nothing at first."""
    start, shown = time.perf_counter(), ""

    def progress(done: float) -> None:
        nonlocal shown
        if time.perf_counter() - start > _PATIENCE_SECONDS and sys.stderr and sys.stderr.isatty():
            shown = f"primdispatch: preparing the network, {done:4.0%}"
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield progress
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
