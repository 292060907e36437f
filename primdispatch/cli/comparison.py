"""Running every entry that can on one problem: its time and its error."""

from collections.abc import Sequence
from typing import Any

import attrs

from primdispatch.cli import trials
from primdispatch.cli.oracle import oracle_for
from primdispatch.cli.peak import Peak, peak_for
from primdispatch.cli.problems import Case, can_run
from primdispatch.core.types import TOLERANCE
from primdispatch.dispatch import measure, primitive, timing
from primdispatch.dispatch.gpu_entries import is_gpu
from primdispatch.dispatch.report import Report
from primdispatch.dispatch.workload import Workload


@attrs.frozen(kw_only=True)
class Row:
    """One entry. The measurements are None where it was not run."""

    impl: str
    chosen: bool
    summary: str
    estimated_seconds: float
    seconds: float | None = None
    gflops: float | None = None  # of the direct algorithm's operations, so Winograd may pass peak
    peak_share: float | None = None
    error: float | None = None
    accurate: bool | None = None  # the error is within the tolerance
    breaches: tuple[trials.Breach, ...] | None = None  # None unless it was tried on hard data
    correct: bool | None = None  # it is accurate, with no breach

    @property
    def failed_on(self) -> str:
        """The kinds of hard data."""
        return ", ".join(dict.fromkeys(breach.data for breach in self.breaches or ()))


@attrs.frozen
class Comparison:
    case: Case
    report: Report
    rows: tuple[Row, ...] = ()
    peak: Peak | None = None
    tolerance: float | None = None

    @property
    def passed(self) -> bool:
        return bool(self.report.chosen) and all(row.correct is not False for row in self.rows)

    @property
    def chosen(self) -> Row | None:
        return next((row for row in self.rows if row.chosen), None)

    @property
    def best(self) -> Row | None:
        """The fastest entry with a right result."""
        right = (row for row in self.rows if row.correct)
        return min(right, key=lambda row: row.seconds or 0.0, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.case.to_dict(),
            "problem": self.report.problem,
            "flops": self.case.problem.flops,
            "chosen": self.report.chosen,
            "best": self.best.impl if self.best else None,
            "passed": self.passed,
            "tolerance": self.tolerance,
            "peak": attrs.asdict(self.peak) if self.peak else None,
            "entries": [attrs.asdict(row) for row in self.rows],
        }


@attrs.frozen
class Total:
    """Over the problems where both were timed."""

    problems: int
    chosen_seconds: float
    best_seconds: float
    ratio: float


def compare(
    case: Case, effort: timing.Effort, progress: timing.Progress, only_chosen: bool = False
) -> Comparison:
    timed = _on_ordinary_data(case, effort, progress, only_chosen)
    if not (names := [row.impl for row in timed.rows if row.seconds is not None]):
        return timed
    found = trials.breaches(case, names, progress)

    def judged(row: Row) -> Row:
        if (breaches := found.get(row.impl)) is None:
            return row
        return attrs.evolve(row, breaches=tuple(breaches), correct=row.accurate and not breaches)

    return attrs.evolve(timed, rows=tuple(map(judged, timed.rows)))


def _on_ordinary_data(
    case: Case, effort: timing.Effort, progress: timing.Progress, only_chosen: bool
) -> Comparison:
    desc, attr = case.desc, case.attr
    # Under "measure" the dispatcher's candidates hold timings, and the table wants estimates.
    unmeasured = attrs.evolve(attr, heuristics="default")
    able = list(filter(can_run, primitive.dispatch(desc, unmeasured, case.usage).candidates))
    report, p, *_ = primitive.dispatch(desc, attr, case.usage, progress=progress)
    able = [c for c in able if not only_chosen or c.entry.name == report.chosen]
    if not able or not p.batch:
        return Comparison(case, report)

    progress("peak", 0)
    peak, workload = None if is_gpu(attr) else peak_for(p, attr), Workload(desc, attr, p)
    oracle = oracle_for(desc, attr, workload)
    worthwhile = measure.worth_timing(able, effort)
    contenders = {}
    for candidate in able:
        if candidate in worthwhile or candidate.entry.name == report.chosen:
            progress(candidate.entry.name, 0)
            contenders[candidate.entry.name] = workload.contender(candidate)
    errors: dict[str, float] = {}
    times = timing.race(
        contenders, effort, progress, lambda name, run: errors.update({name: oracle.error(run)})
    )

    rows = []
    for candidate in able:
        name = candidate.entry.name
        assert candidate.conf
        row = Row(
            impl=name,
            chosen=name == report.chosen,
            summary=candidate.conf.summary,
            estimated_seconds=candidate.seconds or 0.0,
        )
        if name in times:
            rate = p.flops / times[name]
            tolerance = oracle.tolerance
            if candidate.conf.fpmath != "strict":  # tf32 has the digits of f16
                tolerance = max(tolerance, TOLERANCE[candidate.conf.fpmath.replace("tf32", "f16")])
            row = attrs.evolve(row, seconds=times[name], gflops=rate / 1e9, error=errors[name])
            share = rate / peak.flops if peak else None
            is_accurate = errors[name] <= tolerance
            row = attrs.evolve(row, peak_share=share, accurate=is_accurate, correct=is_accurate)
        rows.append(row)
    return Comparison(case, report, tuple(rows), peak, oracle.tolerance)


def total(comparisons: Sequence[Comparison]) -> Total | None:
    pairs = [(c.chosen.seconds, c.best.seconds) for c in comparisons if c.chosen and c.best]
    if not pairs:
        return None
    chosen, best = map(sum, zip(*pairs, strict=True))
    return Total(len(pairs), chosen, best, chosen / best)
