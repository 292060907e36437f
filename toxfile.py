"""What tox.ini cannot say. tox loads this file as a plugin."""

import atexit
import os
import shutil
import tempfile

from tox.config.cli.parser import ToxParser
from tox.plugin import impl


@impl
def tox_add_option(parser: ToxParser) -> None:
    # The environments of one run share a kernel cache, so that each kernel compiles once.
    if not os.environ.get("PRIMDISPATCH_CACHE_DIR"):
        cache = tempfile.mkdtemp(prefix="primdispatch-kernels-")
        atexit.register(shutil.rmtree, cache, ignore_errors=True)
        os.environ["PRIMDISPATCH_CACHE_DIR"] = cache
