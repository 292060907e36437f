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


def odd_lines(floats: int) -> int:
    """Rounded up to an odd number of cache lines: rows this far apart use all the cache's sets."""
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS


def readers(
    outputs: int, stride: int, taps: int, dilation: int
) -> dict[int, list[tuple[int, int]]]:
    """Along one axis of a tile: for each source offset, the (output, tap) pairs that read it."""
    found: dict[int, list[tuple[int, int]]] = {}
    for output in range(outputs):
        for tap in range(taps):
            found.setdefault(output * stride + tap * dilation, []).append((output, tap))
    return dict(sorted(found.items()))
