"""PRIMDISPATCH_VERBOSE: 1 explains each new primitive on stderr, and 2 also times each call."""

import os
import sys
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from primdispatch.desc import checks
from primdispatch.dispatch.report import Report
from primdispatch.units import duration

P = ParamSpec("P")
T = TypeVar("T")

_VARIABLE = "PRIMDISPATCH_VERBOSE"
_LEVELS = {"0": 0, "1": 1, "2": 2, "none": 0, "dispatch": 1, "all": 2}


def level() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    return _LEVELS[checks.choice(_VARIABLE, value, _LEVELS)] if value else 0


def announce(report: Report) -> None:
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False, highlight=False)
    if console.is_terminal:
        console.print("primdispatch:", report)
    else:  # a log is searched, so its lines stay whole
        print(f"primdispatch: {report}", file=sys.stderr)


def timed(function: Callable[P, T], report: Report) -> Callable[P, T]:
    """`function` itself, or at level 2 a version that logs each call."""
    if level() < 2:
        return function

    def logged(*args: P.args, **keywords: P.kwargs) -> T:
        start = time.perf_counter()
        result = function(*args, **keywords)
        took = duration(time.perf_counter() - start)
        print(f"primdispatch: exec {report.chosen} {report.problem} {took}", file=sys.stderr)
        return result

    return logged
