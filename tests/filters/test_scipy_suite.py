"""SciPy's own tests, as it installs them, on our functions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy

ROOT = Path(__file__).resolve().parents[2]
# With the least number of test functions that reach ours in each.
MODULES = {
    "ndimage.tests.test_filters": 100,
    "signal.tests.test_signaltools": 90,
    "signal.tests.test_upfirdn": 7,
}


@pytest.mark.shapes
@pytest.mark.parametrize("module", MODULES)
def test_all_pass_but_those_that_the_manual_lists(module, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.scipy_suite", "-m", "not slow"]
    command += ["--tb=line", "--pyargs", f"scipy.{module}"]
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    printed = subprocess.run(command, check=False, **options).stdout
    outcomes = re.findall(r"^(same|differs): .*?(\w+)$", printed, re.M)
    manual = (ROOT / "docs/filters.md").read_text(encoding="utf-8")
    assert len(outcomes) >= MODULES[module], printed
    unlisted = [name for kind, name in outcomes if kind == "differs" and f"`{name}`" not in manual]
    # Another release may have a few more tests of the last bits, or of messages.
    assert len(unlisted) <= (0 if scipy.__version__.startswith("1.17.") else 2), printed
