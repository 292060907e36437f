"""What tests share about their surroundings."""

import os
from pathlib import Path
from typing import NoReturn

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def unavailable(reason: str) -> NoReturn:
    """Skip for want of a file, model or system package; in CI, where all must run, fail."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)
