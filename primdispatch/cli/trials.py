"""Trying entries on each kind of hard data. Nothing here is timed."""

from collections.abc import Collection

import attrs

from primdispatch.cli import hard_data
from primdispatch.cli.oracle.promises import PromiseOracle
from primdispatch.cli.problems import Case, can_run
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import FLOATS
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.operation import Desc, prop_kind_of
from primdispatch.dispatch import primitive, timing
from primdispatch.dispatch.workload import Workload


@attrs.frozen
class Breach:
    data: str  # a key of `hard_data.KINDS`
    promise: str  # a key of `promises.BREACHES`


def breaches(
    case: Case, names: Collection[str], progress: timing.Progress
) -> dict[str, list[Breach]]:
    """For each of these entries that can run the case's sums alone."""
    desc, attr = _sums_alone(case)
    if 0 in desc.weights.dims:
        return {}
    dispatched = primitive.dispatch(desc, attr, case.usage)
    able = [c for c in dispatched.candidates if c.entry.name in names and can_run(c)]
    found: dict[str, list[Breach]] = {candidate.entry.name: [] for candidate in able}
    if not able:
        return found
    workload = Workload(desc, attr, dispatched.problem)
    for data, kind in hard_data.KINDS.items():
        hard_data.fill(workload, desc, kind)
        oracle = PromiseOracle(desc, workload, kind.is_whole, kind.is_non_negative)
        for candidate in able:
            progress(f"{candidate.entry.name} on {data}", 1)
            broken = oracle.broken(workload.contender(candidate).call)
            found[candidate.entry.name] += [Breach(data, promise) for promise in broken]
    return found


def _sums_alone(case: Case) -> tuple[Desc, Attr]:
    """The case under strict fpmath, with nothing after the sums, as the promises have it."""
    desc = attrs.evolve(case.desc, bias=None)
    if prop_kind_of(desc) == "backward_data":
        desc = attrs.evolve(desc, src=_as_float(desc.src))
    elif prop_kind_of(desc) != "backward_weights":
        desc = attrs.evolve(desc, dst=_as_float(desc.dst))
    kept = ("impl", "skip", "threads", "max_isa", "max_scratch", "deterministic", "engine")
    return desc, Attr(**{name: getattr(case.attr, name) for name in kept})


def _as_float(result: MemoryDesc) -> MemoryDesc:
    """An integer result would saturate, and so hide errors."""
    if result.dtype in FLOATS:
        return result
    return MemoryDesc(result.dims, "f64" if result.dtype == "s64" else "f32", result.tag)
