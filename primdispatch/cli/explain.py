"""`primdispatch explain`."""

from argparse import Namespace

from primdispatch.cli import gain, output, problems
from primdispatch.dispatch.choice import dispatch


def run(args: Namespace) -> int:
    found = problems.read(args, runs=(args.heuristics or "").lower() == "measure")
    results = []
    for index, case in enumerate(found.cases):
        report = dispatch(case.problem, case.attr).report
        results.append(case.to_dict() | report.to_dict())
        if not args.json:
            if index:
                output.show()
            if case.name:
                output.show(case.name)
            if case.logged:
                output.show(gain.heading(case.logged))
            output.show(report)
    if args.json:
        output.show_json("explain", problems=results, unusable=found.unusable_as_dicts())
    return 0 if all(result["chosen"] for result in results) else 1
