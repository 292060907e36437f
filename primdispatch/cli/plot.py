"""`--plot`: a bar for each entry's speed, and a panel for each problem."""

import contextlib
import io
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primdispatch.cli.comparison import Comparison
from primdispatch.core.counting import ceil_div
from primdispatch.desc.checks import shown
from primdispatch.errors import InvalidArguments
from primdispatch.host.cpu import cpu_name
from primdispatch.units import duration

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOURS = {"the dispatcher's choice": "#2a9d4a", "other entries": "#9db2c4", "wrong": "#d9534f"}
_PANEL_INCHES, _BAR_INCHES = 7.0, 0.27
_MOST_PIXELS = 40e6


def check_possible(file: str) -> None:
    """Fail now, rather than after minutes of timing."""
    if Path(file).suffix.lower() not in _SUFFIXES:
        raise InvalidArguments(f"--plot {shown(file)} must end in {', '.join(_SUFFIXES)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise InvalidArguments(
            "--plot needs matplotlib: install primdispatch with its [plot] extra"
        ) from None
    try:
        target = Path(os.path.realpath(file))
        with contextlib.suppress(FileNotFoundError):
            target.open("r+b").close()
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise _unwritable(file, error) from None


def draw(results: Sequence[Comparison], file: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    columns = max(1, round(math.sqrt(len(results) / 2)))
    rows = ceil_div(len(results), columns)
    bars = max(2, *(len(result.rows) for result in results))
    width, height = columns * _PANEL_INCHES, rows * (bars * _BAR_INCHES + 1) + 0.8
    figure = Figure((width, height), layout="constrained")
    for index, result in enumerate(results):
        _panel(figure.add_subplot(rows, columns, index + 1), result)
    any_wrong = any(row.correct is False for result in results for row in result.rows)
    patches = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    peak = Line2D([], [], color="black", linestyle=":", label="measured peak")
    handles = [*patches[: 2 + any_wrong], peak]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(cpu_name())
    image = io.BytesIO()  # drawing takes seconds, and Ctrl-C must leave nothing behind
    dpi = min(130, math.sqrt(_MOST_PIXELS / (width * height)))
    figure.savefig(image, format=Path(file).suffix[1:].lower(), dpi=dpi)
    try:
        _replace(Path(os.path.realpath(file)), image.getvalue())
    except OSError as error:
        raise _unwritable(file, error) from None


def _replace(target: Path, content: bytes) -> None:
    """Write a file whole, or leave the old one as it was."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())  # some file systems tell of a full disk only now
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _panel(axes: Any, result: Comparison) -> None:
    title = f"{result.case.name}\n{result.report.problem}".strip()
    axes.set_title(title, fontsize=9, loc="right", parse_math=False)
    if not result.rows:
        text = "empty batch" if result.report.chosen else "no implementation"
        axes.text(0.5, 0.5, text, ha="center")
        axes.set_axis_off()
        return
    chosen, other, wrong = _COLOURS.values()
    rows, peak = result.rows, result.peak.flops / 1e9 if result.peak else 0
    speeds = [row.gflops or 0 for row in rows]
    colours = [wrong if row.correct is False else chosen if row.chosen else other for row in rows]
    bars = axes.barh([row.impl for row in rows], speeds, color=colours)
    labels = [duration(row.seconds) if row.seconds else "not run" for row in rows]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    if peak:
        axes.axvline(peak, color="black", linestyle=":", linewidth=1)
    axes.set_xlim(0, 1.15 * max(peak, *speeds))
    threads = f" (threads: {result.peak.threads})" if result.peak else ""
    axes.set_xlabel(f"GFLOP/s of the direct algorithm{threads}", fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def _unwritable(file: str, error: OSError) -> InvalidArguments:
    return InvalidArguments(f"--plot cannot write {shown(file)}: {error.strerror}")
