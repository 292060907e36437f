"""The steps of a GPU's network that run on the host. Their arrays are copied there and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from primdispatch.backends.gpu.arrays import DeviceArray, is_readable, on_host
from primdispatch.core.problem import Problem
from primdispatch.core.program import Call, Program, Run
from primdispatch.core.view import Dtype, Form, View
from primdispatch.desc.attr import Attr
from primdispatch.dispatch.choice import Choice, choose
from primdispatch.errors import Unimplemented
from primdispatch.runtime.binding import Binding


def choose_anywhere(p: Problem, attr: Attr, dtypes: Iterable[Dtype]) -> tuple[Choice, str | None]:
    """The engine's choice. Where a GPU has none, the CPU's, and the reason for explain.

    `dtypes` are those of the arrays that each run brings. The refusal of a forced entry is raised.
    """
    if attr.engine_kind == "cpu":
        return choose(p, attr), None
    try:
        choice = choose(p, attr)
    except Unimplemented as refusal:
        reasons = [reason for verdict in refusal.report.verdicts[-1:] for reason in verdict.reasons]
        if attr.impl:
            raise
        cause = reasons[0].message if reasons else f"{p.operation} has no GPU entry"
    else:
        if not (unread := [dtype for dtype in dtypes if not is_readable(dtype)]):
            return choice, None
        cause = f"no GPU kernel reads {unread[0]}"
    return choose(p, attrs.evolve(attr, engine="cpu", impl=None, skip=())), f"on the CPU: {cause}"


def primitive_step(binding: Binding, given: Mapping[str, View], kept: Mapping[str, View]) -> Call:
    """That of a CPU's primitive. `given` are on the device, "dst" last; `kept` on the host."""
    program = Program(binding.primitive.engine)
    views = {role: program.argument(Form.of(view)) for role, view in given.items()}
    binding.lower({**views, **kept}, program)
    return (_run_primitive, program.engine.load(program), *given.values())


def _run_primitive(run: Run, *arrays: DeviceArray) -> None:
    copies = [array.to_host() for array in arrays]
    run(*copies)
    arrays[-1].assign(copies[-1])


def call_function(
    function: Callable[..., Any], arguments: tuple[Any, ...], dst: DeviceArray, *arrays: Any
) -> None:
    """The step of a host node."""
    dst.assign(function(*map(on_host, arrays), *arguments))
