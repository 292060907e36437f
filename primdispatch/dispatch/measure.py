"""`heuristics="measure"`: time the candidates once, and keep the timings on disk."""

import json
import math
from collections.abc import Sequence
from typing import Literal

import attrs

from primdispatch.core.problem import Problem, Tensor
from primdispatch.core.reason import heuristic
from primdispatch.desc.attr import Attr
from primdispatch.desc.memory import format_of
from primdispatch.desc.operation import Desc
from primdispatch.desc.post_ops import Binary
from primdispatch.dispatch import free_memory, timing, walk
from primdispatch.dispatch.gpu_entries import device_name, is_gpu
from primdispatch.dispatch.gpu_execution import GpuExecution
from primdispatch.dispatch.units import duration
from primdispatch.dispatch.workload import Workload, memory_needed
from primdispatch.host.cpu import core_budget, cpu_name
from primdispatch.host.store import TUNING
from primdispatch.jit.cache import GENERATORS, source_digest

FORMAT = 1  # of the records
EFFORT = timing.Effort(rounds=3, turn_seconds=0.015, patience_seconds=0.02)

# These differ between spellings of one layer, or do not change which entry is fastest. Any other
# field of a problem is in the key, so a new one cannot be forgotten.
_NOT_IN_KEY = ("pad_r", "has_bias", "step_parameters", "prop_kind", "algorithm")


@attrs.frozen
class Timings:
    seconds: dict[str, float] = attrs.Factory(dict)  # by entry; the hopeless are left out
    # "unneeded": there was no choice to make. "found": on disk. "saved" or "unsaved": timed now.
    origin: Literal["unneeded", "found", "saved", "unsaved"] = "unneeded"


def timings(
    desc: Desc,
    attr: Attr,
    p: Problem,
    candidates: Sequence[walk.Candidate],
    *,
    force: bool = False,
    progress: timing.Progress = timing.no_progress,
) -> Timings:
    """Of the entries that accept. With `force`, a stored record is ignored and replaced."""
    accepting = [candidate for candidate in candidates if not candidate.reasons]
    if len(accepting) < 2 or not p.batch:
        return Timings()
    names = [candidate.entry.name for candidate in accepting]
    key = _key(p, attr, names)
    if not force and (stored := _read(TUNING.get(key), names)):
        return Timings(stored, "found")

    timed = worth_timing(accepting, EFFORT)
    free_memory.require(memory_needed(desc, attr, p, timed), f"timing {desc}")
    workload, contenders = Workload(desc, attr, p), {}
    for candidate in timed:
        progress(candidate.entry.name, 0)
        contenders[candidate.entry.name] = (
            _on_gpu(workload, candidate, p, attr) if is_gpu(attr) else workload.contender(candidate)
        )
    seconds = timing.race(contenders, EFFORT, progress)
    record = {"format": FORMAT, "problem": str(desc), "seconds": seconds}
    return Timings(seconds, "saved" if TUNING.put(key, json.dumps(record).encode()) else "unsaved")


def _on_gpu(
    workload: Workload, candidate: walk.Candidate, p: Problem, attr: Attr
) -> timing.Contender:
    execution = walk.execution_of(candidate, p, attr)
    assert isinstance(execution, GpuExecution)
    arrays = (workload.src, workload.weights(), workload.bias, workload.dst, workload.operands)
    return timing.Contender(execution.rehearsal(*arrays), candidate.seconds or 0.0, True)


def worth_timing(
    candidates: Sequence[walk.Candidate], effort: timing.Effort
) -> list[walk.Candidate]:
    estimates = [candidate.seconds or 0.0 for candidate in candidates]
    return [
        candidate
        for candidate, estimate in zip(candidates, estimates, strict=True)
        if timing.is_worth_timing(estimate, min(estimates), effort)
    ]


def in_place_of_estimates(
    candidates: Sequence[walk.Candidate], seconds: dict[str, float], attr: Attr
) -> list[walk.Candidate]:
    """Compare the timed entries with each other. The untimed cannot win, unless they are forced."""
    timed = [
        attrs.evolve(candidate, seconds=seconds[candidate.entry.name])
        for candidate in candidates
        if candidate.entry.name in seconds
    ]
    compared = {candidate.entry.name: candidate for candidate in walk.refuse_slower(timed, attr)}
    return [
        compared.get(candidate.entry.name) or _untimed(candidate, seconds, attr)
        for candidate in candidates
    ]


def _untimed(candidate: walk.Candidate, seconds: dict[str, float], attr: Attr) -> walk.Candidate:
    if candidate.reasons:
        return candidate
    own, best = candidate.seconds or 0.0, min(seconds, key=seconds.__getitem__)
    message = f"not timed: estimated at {duration(own)}, and {best} took {duration(seconds[best])}"
    fix = f"pass impl={candidate.entry.name!r}"
    reason = heuristic("untimed", own, seconds[best], message=message, fix=fix)
    if candidate.entry.is_named(attr.impl):
        return attrs.evolve(candidate, waived=(*candidate.waived, reason))
    return attrs.evolve(candidate, reasons=(reason,))


def _key(p: Problem, attr: Attr, names: list[str]) -> str:
    def tensor(t: Tensor) -> object:
        dense_as = sorted(layout.value for layout in t.dense_as)
        return (t.dtype, t.tag if len(dense_as) < 2 else "either", dense_as)

    problem = attrs.asdict(p, recurse=False, filter=lambda field, _: field.name not in _NOT_IN_KEY)
    problem |= {
        "src": tensor(p.src),
        "dst": tensor(p.dst),
        "weights": (p.weights.dtype, format_of(p.weights)),
        "weights_zero_points": p.is_integer and p.weights_range,
    }
    operands = [op.dtype or p.step_dtype for op in attr.post_ops if isinstance(op, Binary)]
    threads = walk.threads_of(attr)
    machine = (device_name(attr) or cpu_name(), threads, min(threads, core_budget()))
    code = source_digest(*GENERATORS, "arrays", "gpu", "dispatch")
    return repr((code, machine, problem, operands, walk.scratch_budget(attr), names))


def _read(content: bytes | None, names: list[str]) -> dict[str, float]:
    """Empty unless the record is sound."""
    try:
        record = json.loads(content or b"")
        seconds = {name: float(value) for name, value in record["seconds"].items()}
        is_sound = record["format"] == FORMAT and all(
            name in names and 0 <= value < math.inf for name, value in seconds.items()
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}
    return seconds if is_sound else {}
