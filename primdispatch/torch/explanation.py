"""What runs where in an optimized model."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from primdispatch import Report
from primdispatch.torch.weights import Converted


class Step(NamedTuple):
    name: str
    operations: tuple[str, ...]
    outcome: Converted | str  # or the reason why it stays in PyTorch


@attrs.frozen
class LayerReport:
    """A layer has an `impl` and a `report`, or else the `reason` why it stays in PyTorch."""

    name: str
    operations: tuple[str, ...]
    impl: str | None = None
    report: Report | None = attrs.field(default=None, repr=False)
    reason: str | None = None


@attrs.frozen(repr=False)
class Explanation:
    """The layers in the order in which they run. It prints as a table."""

    layers: tuple[LayerReport, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = [("layer", "operations", "implementation")]
        for layer in self.layers:
            outcome = layer.impl or f"PyTorch: {layer.reason}"
            rows.append((layer.name or "(model)", ", ".join(layer.operations), outcome))
        names, operations = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{a:<{names}}  {b:<{min(operations, 48)}}  {c}" for a, b, c in rows]
        return "\n".join([*lines, *self.notes])


def explanation(steps: Iterable[Step], notes: Iterable[str]) -> Explanation:
    """One module's consecutive operations in PyTorch make one line."""
    layers = []
    for (name, outcome), group in itertools.groupby(steps, lambda step: (step.name, step.outcome)):
        operations = tuple(operation for step in group for operation in step.operations)
        if isinstance(outcome, str):
            layers.append(LayerReport(name, tuple(dict.fromkeys(operations)), reason=outcome))
        elif plan := outcome.latest:
            layers.append(LayerReport(name, operations, plan.impl, plan.explain()))
    return Explanation(tuple(layers), tuple(notes))
