"""Sharing tasks among threads."""

from primdispatch.core.counting import ceil_div


def useful_threads(tasks: int, threads: int) -> float:
    """The speed-up from `threads` on equal tasks."""
    return max(tasks, 1) / max(1, ceil_div(tasks, threads))
