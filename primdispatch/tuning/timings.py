"""`heuristics="measure"`: time the candidates once, and keep the timings on disk."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Literal

import attrs

from primdispatch.desc.attr import Attr
from primdispatch.host import free_memory
from primdispatch.host.cpu import core_budget, cpu_name
from primdispatch.host.store import TUNING
from primdispatch.runtime.primitive import Primitive
from primdispatch.tuning import timing
from primdispatch.tuning.workload import Workload, memory_needed

FORMAT = 1  # of the records
EFFORT = timing.Effort(rounds=3, turn_seconds=0.015, patience_seconds=0.02)


@attrs.frozen
class Timings:
    seconds: dict[str, float] = attrs.Factory(dict)  # by entry; the hopeless are left out
    # "unneeded": there was no choice to make. "found": on disk. "saved" or "unsaved": timed now.
    origin: Literal["unneeded", "found", "saved", "unsaved"] = "unneeded"


def find(
    attr: Attr, estimates: Mapping[Primitive, float], force: bool, progress: timing.Progress
) -> Timings:
    """The timings of the entries that accept. With `force`, a stored record is replaced."""
    if len(estimates) < 2 or not (first := next(iter(estimates))).problem.pixels:
        return Timings()
    p, key, names = first.problem, _key(first, attr), [each.impl for each in estimates]
    if not force and (stored := _read(TUNING.get(key), names)):
        return Timings(stored, "found")

    timed = timing.worth_timing(estimates, EFFORT)
    free_memory.require(memory_needed(p, timed), f"timing {p.title}")
    workload, contenders = Workload(p, attr), {}
    for primitive in timed:
        progress(primitive.impl, 0)
        contenders[primitive.impl] = workload.contender(primitive, estimates[primitive])
    seconds = timing.race(contenders, EFFORT, progress)
    record = {"format": FORMAT, "problem": p.title, "candidates": names, "seconds": seconds}
    return Timings(seconds, "saved" if TUNING.put(key, json.dumps(record).encode()) else "unsaved")


def _key(primitive: Primitive, attr: Attr) -> str:
    """It is part of the format, since later releases must find today's records.

    It leaves out what differs between spellings of one layer, or cannot change the fastest entry.
    """
    gpu, threads = primitive.target.gpu, attr.threads or core_budget()
    fields = primitive.problem.tuning_fields(attr) | {
        "selection": (attr.engine or "cpu", attr.impl, sorted(attr.skip), attr.max_isa),
        "max_scratch": attr.max_scratch,
        "machine": (gpu.name if gpu else cpu_name(), threads, min(threads, core_budget())),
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
