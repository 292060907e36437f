"""From descriptors to a report, and to a cached primitive that is ready to run."""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import attrs

from primdispatch import impls
from primdispatch.arrays.parts import Parts
from primdispatch.core.normalise import normalise
from primdispatch.core.problem import Problem, Usage
from primdispatch.desc.attr import Attr
from primdispatch.desc.operation import Desc
from primdispatch.dispatch import acl, measure, timing, verbose, walk
from primdispatch.dispatch.execution import Execution
from primdispatch.dispatch.gpu_entries import is_gpu
from primdispatch.dispatch.gpu_execution import GpuExecution
from primdispatch.dispatch.report import Report
from primdispatch.dispatch.units import duration
from primdispatch.dispatch.verdict import Verdict
from primdispatch.errors import PerformanceWarning, Unimplemented
from primdispatch.host.lru import ByteLru

_LARGE_FLOPS = 100_000_000
_NOTICEABLE_SECONDS, _DEAR_BUDGET = (
    0.01,
    10,
)  # a budget that costs so many times the time is warned of
# A report takes about 16 KiB, and a primitive may keep a kernel alive that its own cache dropped.
_REPORT_BYTES = 24 << 10
_KERNEL_BYTES = 200 << 10

primitives: ByteLru["Primitive"] = ByteLru(24 << 20)


@attrs.define(eq=False)
class Primitive:
    impl: str
    report: Report
    execution: Execution | GpuExecution
    announced: bool = False

    @property
    def nbytes(self) -> int:
        """Roughly what it keeps alive. Each form of a deconvolution's parts has its own kernel."""
        attr, packing = self.report.attr, self.execution.conf.packing
        parts = packing.packings if isinstance(packing, Parts) else (packing,)
        kernels = len(set(map(id, parts))) * (bool(self.execution.isa) or is_gpu(attr))
        values = len(attr.weights_scale or ()) + len(attr.weights_zero_point or ())
        return _REPORT_BYTES * (1 + len(parts) // 8) + _KERNEL_BYTES * kernels + 96 * values


class Decision(NamedTuple):
    report: Report
    problem: Problem
    candidates: list[walk.Candidate]
    timings: measure.Timings


def explain(desc: Desc, attr: Attr, usage: Usage) -> Report:
    return dispatch(desc, attr, usage).report


def primitive_for(desc: Desc, attr: Attr, usage: Usage) -> Primitive:
    key = (desc, attr, usage, walk.threads_of(attr))
    primitive = primitives.get(key)
    if primitive is None:
        primitive = _create(desc, attr, usage)
        primitives.put(key, primitive, primitive.nbytes)
    if not primitive.announced and verbose.level():
        primitive.announced = True
        verbose.announce(primitive.report)
    return primitive


def dispatch(
    desc: Desc,
    attr: Attr,
    usage: Usage,
    *,
    force: bool = False,
    progress: timing.Progress = timing.no_progress,
) -> Decision:
    """`force` and `progress` are for `heuristics="measure"`."""
    p = normalise(desc, attr, usage)
    candidates = walk.ask_all(impls.algorithms_for(p, attr.engine), p, attr)
    timings = measure.Timings()
    if attr.heuristics == "measure":
        timings = measure.timings(desc, attr, p, candidates, force=force, progress=progress)
    if timings.seconds:
        candidates = measure.in_place_of_estimates(candidates, timings.seconds, attr)
    elif not acl.applies(p, attr):
        candidates = walk.refuse_one_off(candidates, p, attr)
        candidates = walk.refuse_slower(candidates, attrs.evolve(attr, heuristics="default"))
    verdicts = tuple(map(_verdict, candidates))
    conf = next((candidate.conf for candidate in candidates if not candidate.reasons), None)
    measured = frozenset(timings.seconds)
    report = Report(desc, attr, verdicts, measured, p, walk.threads_of(attr), conf)
    return Decision(report, p, candidates, timings)


def _verdict(candidate: walk.Candidate) -> Verdict:
    if not candidate.conf or any(reason.kind == "unsupported" for reason in candidate.reasons):
        return Verdict(candidate.entry.name, candidate.reasons, candidate.waived)
    summary = candidate.conf.summary + "; data is reordered" * candidate.reorders
    return Verdict(
        candidate.entry.name, candidate.reasons, candidate.waived, candidate.seconds, summary
    )


def _create(desc: Desc, attr: Attr, usage: Usage) -> Primitive:
    report, p, candidates, _ = dispatch(desc, attr, usage)
    chosen = next((candidate for candidate in candidates if not candidate.reasons), None)
    if chosen is None:
        raise Unimplemented(report)
    if chosen.entry.algorithm.name == "reference" and not attr.impl and p.flops >= _LARGE_FLOPS:
        message = f"a large problem falls to the slow reference implementation:\n{report}"
        warnings.warn(message, PerformanceWarning, stacklevel=_callers_level())
    elif attr.max_scratch is not None:
        _warn_of_budget(desc, attr, usage, chosen)
    return Primitive(chosen.entry.name, report, walk.execution_of(chosen, p, attr))


def _warn_of_budget(desc: Desc, attr: Attr, usage: Usage, chosen: walk.Candidate) -> None:
    if (seconds := chosen.seconds or 0.0) < _NOTICEABLE_SECONDS:
        return
    heuristics = "default" if attr.heuristics == "measure" else attr.heuristics
    free = dispatch(desc, attrs.evolve(attr, max_scratch=None, heuristics=heuristics), usage)
    best = next((verdict for verdict in free.report.verdicts if verdict.accepted), None)
    if best and best.seconds and seconds > _DEAR_BUDGET * best.seconds:
        message = (
            f"max_scratch={attr.max_scratch} leaves {chosen.entry.name} (~{duration(seconds)}); "
            f"without it, {best.impl} would run (~{duration(best.seconds)})"
        )
        warnings.warn(message, PerformanceWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside the package."""
    package = str(Path(impls.__file__).parents[1])
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level
