"""The attributes that a model changes, and its graphs therefore take and give back."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from primdispatch.torch.capture.snapshot import MISSING, Change


class Uncapturable(Exception):
    """Why no graph can stand for the model's code. If the call has run, `result` is set."""

    result: Any = MISSING


@attrs.frozen(eq=False)
class Slot:
    """An attribute, buffer or parameter."""

    holder: dict[str, Any]
    key: str
    name: str
    is_parameter: bool

    @classmethod
    def around(cls, change: Change) -> "Slot":
        """The attribute that was changed, or that holds the container that was."""
        place, key = change
        while not place.holds_attributes and place.parent:
            place, key = place.parent, place.key
        if not place.holds_attributes or torch.is_tensor(place.parent and place.parent.value):
            raise Uncapturable(f"it changes {change.name}")
        return cls(place.value, key, place.name_of(key), place.key == "_parameters")

    def read(self) -> Any:
        return self.holder.get(self.key, MISSING)

    def write(self, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(self.key, None)
        elif self.is_parameter and type(value) is torch.Tensor:
            self.holder[self.key] = torch.nn.Parameter(value, requires_grad=False)
        else:
            self.holder[self.key] = value


class State:
    """A set of slots. It only grows."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, str], Slot] = {}

    @property
    def slots(self) -> list[Slot]:
        return list(self._slots.values())

    def add(self, slots: Iterable[Slot]) -> bool:
        """Whether any of them is new."""
        known = len(self._slots)
        self._slots = self._slots | {(id(slot.holder), slot.key): slot for slot in slots}
        return len(self._slots) > known

    def read(self) -> list[Any]:
        return [slot.read() for slot in self._slots.values()]

    def write(self, values: Sequence[Any]) -> None:
        for slot, value in zip(self._slots.values(), values, strict=True):
            slot.write(value)
