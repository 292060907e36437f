"""`primdispatch tune`."""

from argparse import Namespace

from rich.text import Text

from primdispatch.cli import output, problems, tables
from primdispatch.desc import checks
from primdispatch.dispatch.choice import Walk, dispatch
from primdispatch.host.store import TUNING
from primdispatch.units import duration

_ORIGINS = {
    "saved": "Timed and saved.",
    "unsaved": "Timed, but NOT saved.",
    "found": "From stored timings; --force times it again.",
    "unneeded": "Nothing to time: there is no choice to make.",
}


def run(args: Namespace) -> int:
    args.heuristics = checks.choice(
        "tune's --heuristics", args.heuristics or "measure", ["measure"]
    )
    found = problems.read(args, runs=True)
    cases, results = found.cases, []
    for index, case in enumerate(cases):
        with output.progress_bar(index, len(cases)) as progress:
            walk = dispatch(case.problem, case.attr, force=args.force, progress=progress)
        results.append({**case.to_dict(), "timings": walk.timings.origin, **walk.report.to_dict()})
        if not args.json:
            if index:
                output.show()
            _show(case, walk)
    if args.json:
        unusable = found.unusable_as_dicts()
        output.show_json("tune", folder=TUNING.folder, problems=results, unusable=unusable)
    unsaved = any(result["timings"] == "unsaved" for result in results)
    if unsaved:
        output.complain(
            f"could not save the timings in {TUNING.folder}: it must be a folder that you, and "
            "only you, can write to; PRIMDISPATCH_CACHE_DIR names another place"
        )
    return 0 if all(result["chosen"] for result in results) and not unsaved else 1


def _show(case: problems.Case, walk: Walk) -> None:
    report, seconds = walk.report, walk.timings.seconds
    if not report.chosen:
        output.show(report)
        return
    output.show(tables.title(case, report.chosen))
    if seconds:
        table = tables.new("entry", "time")
        for verdict in report.verdicts:
            is_chosen = verdict.impl == report.chosen
            if verdict.impl in seconds:
                tables.add(table, is_chosen, verdict.impl, duration(seconds[verdict.impl]))
            elif any(reason.code == "untimed" for reason in (*verdict.reasons, *verdict.waived)):
                tables.add(table, is_chosen, verdict.impl, Text("not timed", "dim"))
        output.show(table)
    output.show(_ORIGINS[walk.timings.origin])
