"""The order of a caller's axes, and views in the order that executors use."""

from collections.abc import Sequence
from typing import Any

import attrs

from primdispatch.api.describe import Form
from primdispatch.arrays.buffers import Shape
from primdispatch.desc import checks
from primdispatch.desc.dtypes import Array
from primdispatch.desc.tags import data_tag, spatial_letters
from primdispatch.errors import InvalidArguments


@attrs.frozen
class Axes:
    letters: str  # of "ndhwc" or "oidhw"
    _index: tuple[slice | None, ...]
    _order: tuple[int, ...]

    @classmethod
    def of(cls, letters: str, canonical: str) -> "Axes":
        missing = "".join(letter for letter in canonical if letter not in letters)
        order = tuple((missing + letters).index(letter) for letter in canonical)
        return cls(letters, (None,) * len(missing) + (slice(None),), order)

    def view(self, array: Array) -> Array:
        """With all five axes, in the canonical order."""
        return array[self._index].transpose(self._order)

    def pick(self, values: Sequence[int], letters: str) -> tuple[int, ...]:
        """One of `values` per letter; 1 for an axis that the caller lacks."""
        own = dict(zip(self.letters, values, strict=True))
        return tuple(own.get(letter, 1) for letter in letters)

    def arranged(self, values: Sequence[int], letters: str) -> tuple[int, ...]:
        """The opposite of `pick`."""
        return tuple(values[letters.index(letter)] for letter in self.letters)


def data_axes(layout: Any, rank: int, name: str, shape: Shape, weights: Shape) -> Axes:
    first, last = data_tag(rank, channels_last=False), data_tag(rank, channels_last=True)
    names = {first: first, last: last, "channels_first": first, "channels_last": last}
    argument = f"layout, for {rank} spatial axes,"
    letters = first if layout is None else names[checks.choice(argument, layout, names)]
    if len(shape) not in (rank + 1, rank + 2):
        raise InvalidArguments(
            f"{name} has shape {shape}, but weights {weights} call for {rank + 2} axes "
            f"({letters}), or {rank + 1} without a batch"
        )
    return Axes.of(letters[-len(shape) :], "ndhwc")


def weights_axes(layout: Any, rank: int, transposed: bool) -> Axes:
    space = spatial_letters(rank)
    names = (*[f"io{space}"] * transposed, f"oi{space}", f"o{space}i", f"{space}io")
    letters = names[0] if layout is None else checks.choice("weights_layout", layout, names)
    return Axes.of(letters, "oidhw")


def stored_tag(array: Form, data: Axes, rank: int) -> tuple[str, bool]:
    """The tag that suits an array, and whether it is dense in it."""
    last = data_tag(rank, channels_last=True)
    own = last if data.letters.endswith("c") else data_tag(rank, channels_last=False)
    for tag in (own, last):
        step, dense = array.dtype.itemsize, True
        for size, stride in zip(
            *(data.pick(v, tag[::-1]) for v in (array.shape, array.strides)), strict=True
        ):
            dense &= size == 1 or stride == step
            step *= size
        if dense or not step:
            return tag, True
    return own, False


class WindowViews:
    def __init__(self, data: Axes, weights: Axes, groups: int) -> None:
        self.src = self.dst = self.operand = data.view
        self._weights, self._groups = weights, groups

    def weights(self, array: Array) -> Array:
        view = self._weights.view(array)
        if not self._weights.letters.startswith("io"):
            return view
        # There it is the inputs that count through all the groups.
        return view.reshape(len(view), self._groups, -1, *view.shape[2:]).swapaxes(0, 1)

    def bias(self, array: Array) -> Array:
        return array

    def write_back(self, view: Array, result: Array) -> None:
        """`dst` never copies."""
