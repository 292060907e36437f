"""Seeing what a call changes in a model and around it, and undoing it."""

import enum
import io
import itertools
import pickle
import random
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from primdispatch.torch.capture.reach import SCALARS, Place, held_by, reach
from primdispatch.torch.memory import bits, dense


class _Absent(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = _Absent.MISSING  # the value of an attribute or item that does not exist

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SHARED_GENERATORS = {
    "Python's random state": random._inst,
    "NumPy's random state": np.random.mtrand._rand,
}


class Change(NamedTuple):
    """`place` holds another object under `key`, or that object's own content is another."""

    place: Place
    key: Any

    @property
    def name(self) -> str:
        return self.place.name_of(self.key)

    @property
    def value(self) -> Any:
        """What it holds now."""
        return held_by(self.place.value).get(self.key, MISSING)


class _Saved(NamedTuple):
    """A tensor as it was."""

    view: Any  # of the memory that it had
    version: int | None
    values: Any  # None if it is not the model's own

    @classmethod
    def of(cls, place: Place) -> "_Saved":
        tensor = place.value
        return cls(tensor.detach(), version_of(tensor), tensor.clone() if place.owned else None)

    def is_moved(self, tensor: Any) -> bool:
        return _where(tensor) != _where(self.view)

    def is_written(self) -> bool:
        """Values count too: NumPy and batch norm's statistics write without a new version."""
        if version_of(self.view) != self.version:
            return True
        return self.values is not None and not _bits(self.view).equal(_bits(self.values))


class Snapshot:
    """All that the roots can reach, as it is now. It holds a copy of their tensors."""

    def __init__(self, **roots: Any) -> None:
        self.places = reach(**roots, **_SHARED_GENERATORS)
        self._tensors = {
            place: _Saved.of(place) for place in self.places.values() if _is_plain(place.value)
        }
        self._contents = {place: hidden_content(place.value) for place in self.places.values()}

    def assigned(self) -> Iterator[Change]:
        """The attributes, items and variables that refer to something else now."""
        for place in self.places.values():
            before, now = place.held, held_by(place.value)
            for key in before | now:
                if not is_same(before.get(key, MISSING), now.get(key, MISSING)):
                    yield Change(place, key)
            if list(before) != list(now) and before.keys() == now.keys():
                yield Change(place, next(iter(now)))  # the order of a dict

    def written(self) -> Iterator[Change]:
        """Each reference to a tensor that has other values or other memory now."""
        changed = {place for place in self._tensors if self._is_changed(place)}
        memory = {storage_of(self._tensors[place].view) for place in changed}
        tensors = {
            id(place.value)
            for place, saved in self._tensors.items()
            if place in changed or storage_of(saved.view) in memory - {0}
        }
        for place in self.places.values():
            yield from (
                Change(place, key) for key, each in place.held.items() if id(each) in tensors
            )

    def advanced(self) -> Iterator[Place]:
        """The arrays, sets, iterators and random generators whose content is another now."""
        for place, before in self._contents.items():
            if before != hidden_content(place.value):
                yield place

    def restore_containers(self) -> None:
        """Undoes the changes to the attributes, dicts and lists that the roots own."""
        for place in {change.place for change in self.assigned() if change.place.owned}:
            if isinstance(place.value, dict):
                place.value.clear()
                place.value.update(place.held)
            elif isinstance(place.value, list | deque):
                place.value.clear()
                place.value.extend(place.held.values())

    def restore(self) -> None:
        """Undoes the changes to the roots' containers and tensors."""
        self.restore_containers()
        for place in [each for each in self._tensors if each.owned and self._is_changed(each)]:
            tensor, saved = place.value, self._tensors[place]
            if saved.is_moved(tensor):
                tensor.data = saved.view
            if not _bits(saved.view).equal(_bits(saved.values)):
                tensor.copy_(saved.values)

    def _is_changed(self, place: Place) -> bool:
        saved = self._tensors[place]
        return saved.is_moved(place.value) or saved.is_written()


def storage_of(tensor: Any) -> int:
    """The address of a tensor's memory, or 0 if it has none."""
    return int(tensor.untyped_storage().data_ptr()) if _is_plain(tensor) else 0


def is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, SCALARS) and type(old) is type(new) and old == new)


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    special = value.is_meta or value.is_nested or value.is_quantized
    return bool(value.layout == torch.strided and not special)


def _where(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def version_of(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _bits(tensor: Any) -> Any:
    return bits(dense(tensor.resolve_conj().resolve_neg()))


def hidden_content(value: Any) -> Any:
    """A digest of what an object holds out of `held_by`'s sight."""
    if isinstance(value, np.ndarray | bytearray):
        return zlib.crc32(np.asarray(value).tobytes())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # there is no telling, so it counts as changed
    return None
