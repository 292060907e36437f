"""Walking the list. In every mode, the first entry with no refusal wins."""

import functools
import sys

import attrs

from primdispatch.core.cost import seconds
from primdispatch.core.implementation import Algorithm, Conf, Target
from primdispatch.core.problem import Problem
from primdispatch.core.reason import Reason, Refusal, heuristic, unsupported
from primdispatch.desc.attr import Attr
from primdispatch.dispatch import acl, entries, gpu_entries
from primdispatch.dispatch.bands import (
    DEFAULT_MAX_SCRATCH,
    Limits,
    default_budget,
    expected_staging,
    plan_bands,
    staging_work,
)
from primdispatch.dispatch.entries import Entry
from primdispatch.dispatch.execution import Execution
from primdispatch.dispatch.gpu_execution import GpuExecution
from primdispatch.dispatch.units import duration, size
from primdispatch.gpu.conf import GpuConf
from primdispatch.host.cpu import core_budget, l2_bytes

MARGIN = 1.05  # a later entry must be this much faster to displace an earlier one
_ONE_OFF_SECONDS = 0.01  # a sixth of the time to compile a kernel


@attrs.frozen
class Candidate:
    """What the walk found out about one entry."""

    entry: Entry
    reasons: Refusal
    waived: Refusal = ()
    conf: Conf | None = None
    seconds: float | None = None
    reorders: bool = False


def threads_of(attr: Attr) -> int:
    return attr.threads or core_budget()


def scratch_budget(attr: Attr) -> int:
    if attr.max_scratch is None and gpu_entries.is_gpu(attr):
        return sys.maxsize  # a GPU copies whole arrays, not bands
    return DEFAULT_MAX_SCRATCH if attr.max_scratch is None else attr.max_scratch


def execution_of(candidate: Candidate, p: Problem, attr: Attr) -> Execution | GpuExecution:
    assert candidate.conf
    if isinstance(candidate.conf, GpuConf):
        return GpuExecution(p, candidate.conf, attr)
    planned, budget = _planned_threads(attr), scratch_budget(attr)
    if attr.max_scratch is None:
        budget = default_budget(p, candidate.conf, planned)
    limits = Limits(min(threads_of(attr), core_budget()), planned, budget)
    return Execution(p, candidate.conf, candidate.entry.isa, limits, attr)


def _planned_threads(attr: Attr) -> int:
    return 1 if attr.deterministic else threads_of(attr)


def ask_all(algorithms: tuple[Algorithm, ...], p: Problem, attr: Attr) -> list[Candidate]:
    """Every entry's own answer, before any is compared with another."""
    listed = entries.expand(algorithms)
    entries.check_names(listed, attr)
    threads = _planned_threads(attr)
    gpu, for_gpu = gpu_entries.look_at(p, attr)
    for_all = (*entries.problem_refusals(p, attr), *for_gpu)
    for_executor = functools.cache(lambda isa: tuple(entries.executor_refusals(isa, p, attr)))

    candidates = []
    for entry in listed:
        target = Target(
            entry.isa, threads, l2_bytes(), scratch_budget(attr), attr.max_scratch is None, gpu
        )
        found = _ask(entry, p, target)
        reasons = (
            *for_all,
            *entries.selection_refusals(entry, p, attr),
            *for_executor(entry.isa),
            *found.reasons,
            *(acl.refusals(entry.algorithm.name, p, threads) if acl.applies(p, attr) else ()),
        )
        waived = [r for r in reasons if r.kind == "heuristic" and entry.is_named(attr.impl)]
        kept = tuple(reason for reason in reasons if reason not in waived)
        candidates.append(attrs.evolve(found, reasons=kept, waived=tuple(waived)))
    return candidates


def _ask(entry: Entry, p: Problem, target: Target) -> Candidate:
    budget = target.max_scratch
    conf = entry.algorithm.init_conf(p, target)
    if not isinstance(conf, Conf):
        return Candidate(entry, conf)
    if isinstance(conf, GpuConf):
        least = conf.staging_bytes(p)
        copies, reorders = 0.0, least > 0
    else:
        staged = expected_staging(p, conf)
        if target.scratch_may_grow:
            budget = default_budget(p, conf, target.threads)
        bands = plan_bands(p, conf, staged, target.threads, budget)
        least, reorders = bands.scratch_bytes, staged.any
        copies = seconds(staging_work(p, staged, bands, entry.isa, target.threads), entry.isa)
    reasons = list(entries.packing_refusal(p, conf.packing))
    if least > budget:
        message = f"its smallest block needs {size(least)} of scratch, the limit is {size(budget)}"
        fix = f"pass max_scratch={least}"
        reasons.append(unsupported("scratch", least, budget, message=message, fix=fix))
    return Candidate(entry, tuple(reasons), (), conf, conf.seconds(p, entry.isa) + copies, reorders)


def refuse_one_off(candidates: list[Candidate], p: Problem, attr: Attr) -> list[Candidate]:
    """A matmul is compiled for K and N. Odd ones tend to be lengths, which differ in each call."""
    if not (p.one_call and p.kind == "matmul" and any(n > 16 and n % 8 for n in (p.ic, p.oc))):
        return candidates
    plain = [c.seconds for c in candidates if c.seconds and not (c.entry.isa or c.reasons)]
    if (took := min(plain, default=_ONE_OFF_SECONDS)) >= _ONE_OFF_SECONDS:
        return candidates
    message = f"K={p.ic} and N={p.oc} may not come again, and NumPy takes only {duration(took)}"
    reason = heuristic("one_off", took, _ONE_OFF_SECONDS, message=message, fix="use plan_matmul")
    return [
        attrs.evolve(c, reasons=(reason,)) if c.entry.isa and not (c.reasons or attr.impl) else c
        for c in candidates
    ]


def refuse_slower(candidates: list[Candidate], attr: Attr) -> list[Candidate]:
    """Add a refusal to each acceptable entry that a later one beats by more than the margin."""
    code = "measured" if attr.heuristics == "measure" else "estimate"
    result: list[Candidate] = []
    best_name, best = "", float("inf")
    for candidate in reversed(candidates):
        own = candidate.seconds
        if not candidate.reasons and own is not None:
            if own > best * MARGIN:
                reason = _slower(code, candidate.entry, own, best_name, best)
                if candidate.entry.is_named(attr.impl):
                    candidate = attrs.evolve(candidate, waived=(*candidate.waived, reason))
                else:
                    candidate = attrs.evolve(candidate, reasons=(reason,))
            elif own < best:
                best_name, best = candidate.entry.name, own
        result.append(candidate)
    return result[::-1]


def _slower(code: str, entry: Entry, own: float, rival: str, best: float) -> Reason:
    verb = "measured" if code == "measured" else "estimated"
    message = f"{verb} at {duration(own)}, against {duration(best)} for {rival}"
    return heuristic(code, own, best, message=message, fix=f"pass impl={entry.name!r}")
