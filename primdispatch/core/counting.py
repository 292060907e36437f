"""Integer arithmetic for cutting work into blocks."""

CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def even_block(count: int, limit: int) -> int:
    """The block size that cuts `count` into as few blocks as `limit` allows, of like size."""
    return max(1, ceil_div(count, ceil_div(max(count, 1), max(limit, 1))))


def useful_threads(tasks: int, threads: int) -> float:
    """The speed-up from `threads` on equal tasks."""
    return max(tasks, 1) / max(1, ceil_div(tasks, threads))
