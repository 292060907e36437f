"""`primdispatch explain`."""

from argparse import Namespace

from primdispatch.cli import gain, layers, output, problems
from primdispatch.dispatch.choice import dispatch
from primdispatch.graph.explanation import Row


def run(args: Namespace) -> int:
    found = problems.read(args, runs=(args.heuristics or "").lower() == "measure")
    results, rows, shown = [], {table: list[Row]() for table in found.tables}, 0
    for case in found.cases:
        walk = dispatch(case.problem, case.attr)
        results.append(case.to_dict() | walk.report.to_dict())
        if case.table and case.row:
            seconds = walk.chosen.seconds if walk.chosen else None
            rows[case.table].append(layers.alone(case.row, walk.report, seconds, False))
        elif not args.json:
            if shown:
                output.show()
            if case.name:
                output.show(case.name)
            if case.logged:
                output.show(gain.heading(case.logged))
            output.show(walk.report)
            shown += 1
    for table in found.tables:
        if not table.is_whole:
            table.replace(rows[table], layers.ALONE)
    if args.json:
        output.show_json("explain", problems=results, **found.to_dict())
    else:
        layers.show(found.tables, follows=bool(shown))
    return 0 if all(result["chosen"] for result in results) else 1
