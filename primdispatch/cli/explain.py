"""`primdispatch explain`."""

from argparse import Namespace

from primdispatch.cli import output, problems
from primdispatch.dispatch import primitive


def run(args: Namespace) -> int:
    cases = problems.read(args, runs=(args.heuristics or "").lower() == "measure")
    results = []
    for index, case in enumerate(cases):
        report = primitive.explain(case.desc, case.attr, case.usage)
        results.append({"name": case.name, **report.to_dict()})
        if not args.json:
            if index:
                output.show()
            if case.name:
                output.show(case.name)
            output.show(report)
    if args.json:
        output.show_json("explain", problems=results)
    return 0 if all(result["chosen"] for result in results) else 1
