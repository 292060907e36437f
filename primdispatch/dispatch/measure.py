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

FORMAT = 1  # of the records
EFFORT = timing.Effort(rounds=3, turn_seconds=0.015, patience_seconds=0.02)

# The fields of a problem that go into a key as they are.
_IN_KEY = (
    *("kind", "rank", "batch", "groups", "ic", "oc", "in_size", "out_size", "kernel", "strides"),
    *("dilation", "pad_l", "padding_mode", "has_src_zero_point", "algorithm", "fpmath"),
    *("one_call", "packs_each_call"),
)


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
    key = _key(p, attr)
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
    record = {"format": FORMAT, "problem": str(desc), "candidates": names, "seconds": seconds}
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


def _key(p: Problem, attr: Attr) -> str:
    """It is part of the format, since later releases must find today's records.

    It leaves out what differs between spellings of one layer, or cannot change the fastest entry.
    """

    def tensor(t: Tensor) -> object:
        dense_as = sorted(layout.value for layout in t.dense_as)
        return (t.dtype, t.tag if len(dense_as) < 2 else "either", dense_as)

    threads, weights = walk.threads_of(attr), format_of(p.weights)
    fields = {name: getattr(p, name) for name in _IN_KEY} | {
        "src": tensor(p.src),
        "dst": tensor(p.dst),
        "weights": (p.weights.dtype, weights and (weights.order, weights.blocks)),
        "weights_range": p.is_integer and p.weights_range,
        "steps": [(step.function, step.source, step.dtype) for step in p.steps],
        "operands": [op.dtype or p.step_dtype for op in attr.post_ops if isinstance(op, Binary)],
        "selection": (attr.engine or "cpu", attr.impl, sorted(attr.skip), attr.max_isa),
        "max_scratch": attr.max_scratch,
        "machine": (device_name(attr) or cpu_name(), threads, min(threads, core_budget())),
    }
    return json.dumps(fields, sort_keys=True)


def _read(content: bytes | None, names: list[str]) -> dict[str, float]:
    """Empty unless the record is sound, and none of these entries is new to it."""
    try:
        record = json.loads(content or b"")
        seconds = {name: float(value) for name, value in record["seconds"].items() if name in names}
        is_sound = record["format"] == FORMAT and all(0 <= s < math.inf for s in seconds.values())
        return seconds if is_sound and set(names) <= set(record["candidates"]) else {}
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}
