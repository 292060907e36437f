"""Running code in a fresh interpreter."""

import subprocess
import sys
import textwrap


def run_python(code):
    """What the code prints. It must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
