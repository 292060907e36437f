"""A call in eager PyTorch, watched: it shows what a graph must do, and whether one can."""

import types
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree

from primdispatch.torch.capture.data_attribute import CountedWrites
from primdispatch.torch.capture.reach import Place, names_in, reach
from primdispatch.torch.capture.seeds import Seeds
from primdispatch.torch.capture.snapshot import Change, Snapshot, storage_of
from primdispatch.torch.capture.state import Slot, State, Uncapturable
from primdispatch.torch.capture.trees import flatten, is_plain
from primdispatch.torch.memory import order_of

# A graph runs the same operators as the trial, apart from paths that code takes only when traced.
_TOLERANCE, _TOLERANCE_OF_16_BITS = 1e-4, 3e-2
# A trace does not record these, and their effect looks like any other draw.
_SEEDING = {"manual_seed", "set_rng_state", "fork_rng"}


class Trial:
    """The call really happens. Its `result` can be used, or `undo` takes it back."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.before = Snapshot(model=model, arguments=(args, kwargs))
        self.argument_tensors = list(filter(torch.is_tensor, flatten((args, kwargs))[0]))
        self.seeds = Seeds.now()
        try:
            with CountedWrites() as watch:
                self.result = model(*args, **kwargs)
        except BaseException:  # if the input is at fault, the model's own error says it best
            self.undo()
            raise
        self.uses_data = watch.uses_data
        self._after = reach(model=model, arguments=(args, kwargs))
        derived = set(derived_weights(self.before.places))
        self._assigned = [
            change
            for change in self.before.assigned()
            if (id(change.place.value), change.key) not in derived
        ]
        self._written = list(self.before.written())
        self._advanced = list(self.before.advanced())

    def undo(self) -> None:
        self.before.restore()
        self.seeds.restore()

    @property
    def only_installed_hooks(self) -> bool:
        """Hugging Face's models do so, and set a flag, when first asked for their hidden states."""
        others = [each for each in self._assigned if not _holds_hooks(each.place)]
        return (
            len(others) < len(self._assigned)
            and all(each.place.owned and each.value is True for each in others)
            and not (self._written or self._advanced)
        )

    @property
    def has_bounded_deque(self) -> bool:
        values = (place.value for place in self._after.values())
        return any(isinstance(value, deque) and value.maxlen is not None for value in values)

    def may_test_for_int(self, state: State) -> bool:
        """Whether code may ask if a slot holds an `int`. A traced counter is none."""
        keys = {slot.key for slot in state.slots}
        tests = {"isinstance", "type"}
        return any("int" in used and used & keys and used & tests for _, used in self._functions())

    def changed_slots(self) -> Iterator[Slot]:
        """The attributes that the call changed. Any other change is `Uncapturable`."""
        for place in self._advanced:
            raise Uncapturable(f"it changes {place.name}")
        for name, used in self._functions():
            if used & _SEEDING:
                raise Uncapturable(f"{name} seeds random numbers")
        written = [change for change in self._written if change.place.root != "arguments"]
        yield from map(slot_of, self._assigned + written)

    def check_state(self, state: State) -> None:
        """Raises `Uncapturable` unless graphs can carry the state, before and after this call."""
        for slot in state.slots:
            before = self.before.places[id(slot.holder)].held.get(slot.key)
            _check_plain(slot, before, self.before.places)
            _check_plain(slot, slot.read(), self._after)
            old, new = _floats(before), _floats(slot.read())
            if old and new and old != new:
                raise Uncapturable(f"it changes a Python float in {slot.name}")
        tensors = filter(torch.is_tensor, flatten(state.read())[0])
        holders = Counter(map(storage_of, tensors))
        for change in self._written:
            if (memory := storage_of(change.place.held[change.key])) and holders[memory] > 1:
                raise Uncapturable(f"it writes to {change.name}, and keeps another view of it")

    def _functions(self) -> Iterator[tuple[str, set[str]]]:
        """Each function that the model may run, with the names that it uses."""
        for place in self.before.places.values():
            if isinstance(place.value, types.FunctionType):
                yield place.name, set(names_in(place.value.__code__))


def slot_of(change: Change) -> Slot:
    if not change.place.owned:
        raise Uncapturable(f"it changes {change.name}, outside the model")
    return Slot.around(change)


class Outcome:
    """A copy of what a call left: its result, the state, and the tensors that it was given."""

    def __init__(self, result: Any, state: list[Any], argument_tensors: list[Any]) -> None:
        for leaf in flatten(result)[0]:
            if not is_plain(leaf):
                raise Uncapturable(f"its result holds a {type(leaf).__name__}")
        leaves, self._structure = flatten((result, state, argument_tensors))
        self.orders = [order_of(leaf) if torch.is_tensor(leaf) else None for leaf in leaves]
        self._leaves = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def agrees_with(self, other: "Outcome") -> bool:
        return self._structure == other._structure and all(map(_agree, self._leaves, other._leaves))


def _agree(first: Any, second: Any) -> bool:
    if not (torch.is_tensor(first) and torch.is_tensor(second)):
        return repr(first) == repr(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.is_meta or first.equal(second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return False
    tolerance = _TOLERANCE if first.itemsize > 2 else _TOLERANCE_OF_16_BITS
    largest = float(first.abs().nan_to_num(0, 0).max())
    return bool(first.allclose(second, 0, tolerance * largest, equal_nan=True))


def _check_plain(slot: Slot, value: Any, places: dict[int, Place]) -> None:
    def check_unshared(part: Any) -> bool:
        # A graph makes its containers anew, so a second name for one would go stale.
        if isinstance(part, dict | list | deque) and places[id(part)].references > 1:
            raise Uncapturable(f"it changes {slot.name}, which has another name too")
        return False

    for leaf in pytree.tree_leaves(value, is_leaf=check_unshared):
        if not is_plain(leaf):
            raise Uncapturable(f"it changes {slot.name}, which holds a {type(leaf).__name__}")


def _floats(value: Any) -> list[str]:
    return [repr(leaf) for leaf in flatten(value)[0] if isinstance(leaf, float)]


def _holds_hooks(place: Place) -> bool:
    return isinstance(place.key, str) and place.key.startswith(("_forward_hooks", "_forward_pre"))


def derived_weights(places: dict[int, Place]) -> Iterator[tuple[int, str]]:
    """PyTorch's hooks assign these before each use, so they carry nothing from call to call."""
    for place in places.values():
        if isinstance(place.value, torch.nn.Module):
            for hook in place.value._forward_pre_hooks.values():
                if isinstance(hook, WeightNorm | SpectralNorm):
                    yield id(vars(place.value)), hook.name
                elif isinstance(hook, BasePruningMethod):
                    yield id(vars(place.value)), hook._tensor_name
