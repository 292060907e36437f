"""Noticing that the caller has changed a model's attributes, cheaply enough to ask on each call."""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from primdispatch.torch.capture.reach import SCALARS, Place, held_by, reach
from primdispatch.torch.capture.snapshot import hidden_content, is_same, storage_of, version_of
from primdispatch.torch.capture.state import State
from primdispatch.torch.capture.trial import derived_weights

_CONTAINERS = (dict, list, deque, tuple, torch.Tensor)


class _Watch:
    """All that an object owns, apart from the model's state."""

    def __init__(self, root: Any, state: State) -> None:
        self.root, places = root, reach(root=root)
        self._ignored = {(id(slot.holder), slot.key) for slot in state.slots}
        self._ignored.update(derived_weights(places))
        holders, kept = {holder for holder, _ in self._ignored}, dict[Place | None, Any]()
        for place in (place for place in places.values() if place.owned):
            parent = place.parent
            if not parent or (
                parent in kept and (id(parent.value), place.key) not in self._ignored
            ):
                kept[place] = place.value
        values = [value for value in kept.values() if id(value) not in holders]
        dicts = [value for value in values if isinstance(value, dict)]
        self._dicts = [each for each in dicts if not _is_flat(each)]
        self._flat = list(filter(_is_flat, dicts))  # such as a thousand labels, or no hooks
        self._flat_copies = list(map(dict, self._flat))
        self._lists = [value for value in values if isinstance(value, list | deque)]
        self._tensors = list(filter(torch.is_tensor, values))
        self._arrays = [value for value in values if isinstance(value, np.ndarray)]
        self._others = [
            value
            for place, value in kept.items()
            if id(value) in holders or (place and _has_slots(place))
        ]
        self._held, self._digests = self._now()

    def has_changed(self) -> bool:
        try:
            if self._flat != self._flat_copies:
                return True
        except (RuntimeError, ValueError):  # a number has become an array
            return True
        held, digests = self._now()
        if digests != self._digests or len(held) != len(self._held):
            return True
        return not (all(map(operator.is_, held, self._held)) or all(map(is_same, held, self._held)))

    def _now(self) -> tuple[list[Any], list[Any]]:
        """The objects that are referred to, and numbers that change with their content."""
        held = list(itertools.chain(*self._dicts, *map(dict.values, self._dicts), *self._lists))
        for value in self._others:
            items = held_by(value).items()
            held += [each for key, each in items if (id(value), key) not in self._ignored]
        digests = [*map(version_of, self._tensors), *map(storage_of, self._tensors)]
        return held, [*digests, *map(hidden_content, self._arrays), *map(len, self._lists)]


def _is_flat(mapping: dict[Any, Any]) -> bool:
    return all(isinstance(value, SCALARS) for value in mapping.values())


def _has_slots(place: Place) -> bool:
    return not isinstance(place.value, _CONTAINERS) and bool(place.held.keys() - {"__dict__"})


class Watches:
    """A part that the caller has seen is watched for ever; the whole model, until the next call."""

    def __init__(self, model: Any, state: State) -> None:
        self._model, self._state = model, state
        self._parts: dict[str, _Watch] = {}
        self._whole: _Watch | None = None
        self._is_exposed = False

    def hand_out(self, name: str, value: Any) -> None:
        is_known = name in self._parts and self._parts[name].root is value
        is_state = any(slot.read() is value for slot in self._state.slots)
        if self._model is not None and not (is_known or is_state or isinstance(value, SCALARS)):
            self._parts = self._parts | {name: _Watch(value, self._state)}

    def expose(self) -> None:
        """Code is about to run that may change any part."""
        if self._model is not None:
            self._whole, self._is_exposed = self._whole or _Watch(self._model, self._state), True

    def may_have_changed(self) -> bool:
        """It needs no lock, and may take another thread's capture for a change."""
        if self._is_exposed:
            return True
        return bool(self._parts) and any(watch.has_changed() for watch in self._parts.values())

    def have_changed(self) -> bool:
        """Since this was last asked."""
        whole = [self._whole] if self._whole and self._is_exposed else []
        changed = any(watch.has_changed() for watch in (*whole, *self._parts.values()))
        self._is_exposed = False
        if changed:
            self._start_anew()
        return changed

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What changes inside, such as which attributes are state, is no news."""
        try:
            yield
        finally:
            self._start_anew()

    def stop(self) -> None:
        self._model, self._whole, self._parts, self._is_exposed = None, None, {}, False

    def _start_anew(self) -> None:
        self._whole = None
        self._parts = {name: _Watch(old.root, self._state) for name, old in self._parts.items()}
