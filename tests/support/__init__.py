"""What tests share about their surroundings."""

import importlib.util
import os
from pathlib import Path
from typing import NoReturn

SHARED = Path(__file__).resolve().parents[3] / "shared"


def unavailable(reason: str) -> NoReturn:
    """Skip for want of a file, model or system package; in CI, where all must run, fail."""
    import pytest  # the emulated Arm Python, which imports this package, has none

    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            unavailable(f"{module} is not installed")
