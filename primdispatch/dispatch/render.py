"""Laying out a report once, as styled lines, for plain text, a terminal and a notebook."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from primdispatch.core.reason import Reason
from primdispatch.dispatch.entries import EXECUTOR_CODES
from primdispatch.dispatch.units import duration
from primdispatch.dispatch.verdict import Verdict

Line = list[tuple[str, str]]  # (text, style)

_WIDTH = 100
_INDENT = " " * 11
# For rich, and as CSS that reads on both light and dark pages.
_STYLES = {
    "": ("", ""),
    "name": ("bold", "font-weight:bold"),
    "quiet": ("dim", "opacity:0.65"),
    "chosen": ("bold green", "color:#2a9d4a;font-weight:bold"),
    "accepts": ("green", "color:#2a9d4a"),
    "refused": ("red", "color:#d9534f"),
    "unsupported": ("red", "color:#d9534f"),
    "heuristic": ("yellow", "color:#c28400"),
    "fix": ("cyan", "color:#2b8fc4"),
}


def lines(
    problem: str,
    facts: dict[str, str],
    verdicts: Sequence[Verdict],
    chosen: str | None,
    measured: bool,
) -> list[Line]:
    """Reasons that many entries share stand once: with all, or with their executor."""
    outcome = (chosen, "chosen") if chosen else ("no implementation", "refused")
    result: list[Line] = [[(problem, "name"), (" -> ", "quiet"), outcome]]
    result += [[(f"  {label:<9}", "quiet"), (text, "")] for label, text in facts.items()]
    result.append([])

    everywhere = [r for r in verdicts[0].reasons if all(r in v.reasons for v in verdicts)]
    if everywhere:
        result += [*_heading("refused", ["every entry"]), *_reasons(everywhere)]

    by_executor: dict[str, list[Verdict]] = {}
    groups: dict[object, list[Verdict]] = {}
    shown: dict[str, list[Reason]] = {}
    for verdict in verdicts:
        algorithm, executor = verdict.impl.split(":")
        own = [r for r in verdict.reasons if r.code not in EXECUTOR_CODES and r not in everywhere]
        shown[verdict.impl] = own
        if any(reason.code in EXECUTOR_CODES for reason in verdict.reasons):
            by_executor.setdefault(executor, []).append(verdict)
        if own or verdict.accepted:
            key = verdict.impl if verdict.accepted else (algorithm, *map(str, own))
            groups.setdefault(key, []).append(verdict)

    for first, *others in groups.values():
        if first.accepted:
            result.append(_accepted(first, first.impl == chosen, measured))
        else:
            result += _heading("refused", [verdict.impl for verdict in (first, *others)])
            result += _reasons(shown[first.impl])
        result += _reasons(first.waived, note="waived: ")
    for executor, refused in by_executor.items():
        unlisted = [verdict.impl for verdict in refused if not shown[verdict.impl]]
        names = [f"every {executor} entry" + (", so also" if unlisted else "")]
        result += _heading("refused", names + unlisted, separator=" ")
        result += _reasons([r for r in refused[0].reasons if r.code in EXECUTOR_CODES])
    return result


def _heading(status: str, names: list[str], separator: str = ", ") -> Iterator[Line]:
    text = names[0] + separator * (len(names) > 1) + ", ".join(names[1:])
    for index, part in enumerate(textwrap.wrap(text, _WIDTH - len(_INDENT))):
        yield [(_INDENT if index else f"  {status:<9}", status), (part, "name")]


def _accepted(verdict: Verdict, chosen: bool, measured: bool) -> Line:
    status = "chosen" if chosen else "accepts"
    time = "" if verdict.seconds is None else f"{'~' * (not measured)}{duration(verdict.seconds)}"
    return [
        (f"  {status:<9}", status),
        (f"{verdict.impl:<22}", "chosen" if chosen else "name"),
        (f"{time:>9}  ", ""),
        (verdict.summary, "quiet"),
    ]


def _reasons(reasons: Sequence[Reason], note: str = "") -> Iterator[Line]:
    for reason in reasons:
        kind = f"{_INDENT}  {reason.kind:<13}"
        line = [(kind, "quiet" if note else reason.kind), (note + reason.message, "")]
        if reason.fix and not note:
            fix = f"  fix: {reason.fix}"
            if sum(len(text) for text, _ in line) + len(fix) > _WIDTH:
                yield line
                line = [(" " * (len(kind) - 2), "")]
            line.append((fix, "fix"))
        yield line


def plain(content: list[Line]) -> str:
    return "\n".join("".join(text for text, _ in line).rstrip() for line in content)


def for_terminal(content: list[Line]) -> Any:
    from rich.text import Text

    rows = (Text.assemble(*((text, _STYLES[style][0]) for text, style in line)) for line in content)
    return Text("\n").join(rows)


def html(content: list[Line]) -> str:
    rows = (
        "".join(f'<span style="{_STYLES[style][1]}">{escape(text)}</span>' for text, style in line)
        for line in content
    )
    return '<pre style="line-height:1.35;overflow-x:auto">' + "\n".join(rows) + "</pre>"
