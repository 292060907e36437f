"""Makes a run independent of the user's settings, and the same each time."""

import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "primdispatch",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("primdispatch")


def pytest_configure(config: pytest.Config) -> None:
    # Before collection: test modules import the library, and xdist's workers inherit this.
    os.environ.pop("PRIMDISPATCH_VERBOSE", None)
    if not os.environ.get("PRIMDISPATCH_CACHE_DIR"):
        folder = tempfile.mkdtemp(prefix="primdispatch-tests-")
        os.environ["PRIMDISPATCH_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
