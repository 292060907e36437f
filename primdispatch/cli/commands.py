"""Running a command, and turning whatever stops it into an exit status."""

import contextlib
import os
import sys
from collections.abc import Sequence

from primdispatch.cli import bench, cache, explain, tune
from primdispatch.cli.arguments import parse
from primdispatch.cli.output import complain
from primdispatch.errors import InvalidArguments

_COMMANDS = {
    "explain": explain.run,
    "check": bench.run,
    "bench": bench.run,
    "tune": tune.run,
    "cache": cache.run,
}
_BAD_INPUT = 2
_PIPE_CLOSED = 141  # as a shell reports SIGPIPE


def run(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            args = parse(argv)
            return _COMMANDS[args.command](args)
        finally:
            sys.stdout.flush()
    except InvalidArguments as error:
        complain(str(error))
        return _BAD_INPUT
    except MemoryError as error:
        complain(f"not enough memory: {error}" if str(error) else "not enough memory")
        return _BAD_INPUT
    except OSError as error:
        # Python flushes once more on its way out, and would report that failure too.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        complain(str(error))
        return _BAD_INPUT
