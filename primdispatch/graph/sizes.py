"""Sizes that follow those of a network's inputs, so that one graph serves many.

A `Size` behaves as the integer that it is in the first call, and records how it came about. Each
decision that is taken on one becomes a guard. The graph serves the calls that pass all its guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

Values = Sequence[Any]  # of a tape's sizes, for one call
Dim = Any  # an int or a `Size`
Dims = tuple[Dim, ...]


class Tape:
    """Each value has a slot. Those of plain numbers keep their first values."""

    def __init__(self) -> None:
        self.hints: list[Any] = []
        self._inputs: list[int] = []  # their slots
        # (slot, function, a, b): of the slots a and b, or with no b of the arguments a.
        self._steps: list[tuple[int, Callable[..., Any], Any, int | None]] = []
        self._known: dict[Hashable, Size] = {}
        self._numbers: dict[Any, int] = {}
        self._guarded: set[int] = set()

    def input(self, hint: int) -> Dim:
        """The next of the integers that a call brings. 0 and 1 change too much to stay open."""
        self._inputs.append((size := self._new(hint)).index)
        return size.fixed() if hint in (0, 1) else size

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` of the arguments, which may hold sizes at any depth. It must be pure."""
        size = self._new(function(*resolved(arguments, self.hints)))
        self._steps.append((size.index, function, arguments, None))
        return size

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`apply` for numbers, which takes no step twice."""
        operands = tuple(map(settled, operands))
        if Size not in map(type, operands):
            return function(*operands)
        slots = tuple(map(self.slot, operands))
        if (size := self._known.get((function, slots))) is None:
            if len(slots) == 2:
                size = self._new(function(self.hints[slots[0]], self.hints[slots[1]]))
                self._steps.append((size.index, function, *slots))
            else:
                size = self.apply(function, *operands)
            self._known[function, slots] = size
        return size

    def linear(self, root: Size, scale: int, shift: int) -> Dim:
        """root * scale + shift. However it is spelt, it is the same size."""
        if not scale or (scale, shift) == (1, 0):
            return root if scale else shift
        size = root if scale == 1 else self.operate(operator.mul, root, scale)
        size = self.operate(operator.add, size, shift) if shift else size
        if type(size) is Size:
            size.line = (root, scale, shift)
        return size

    def slot(self, value: Any) -> int:
        """Where the values of a call have this size or number."""
        if type(value := settled(value)) is Size:
            return value.index
        if (key := (type(value), repr(value))) not in self._numbers:
            self._numbers[key] = self._new(value).index
        return self._numbers[key]

    def guard(self, size: Size) -> None:
        self._guarded.add(size.index)

    def values_for(self, inputs: Sequence[int]) -> Values | None:
        """The value of each size, or None if these inputs fail a guard."""
        hints, guarded, values = self.hints, self._guarded, self.hints.copy()
        for slot, value in zip(self._inputs, inputs, strict=True):
            if slot in guarded and value != hints[slot]:
                return None
            values[slot] = value
        try:
            for slot, function, a, b in self._steps:
                value = (
                    function(*resolved(a, values)) if b is None else function(values[a], values[b])
                )
                if slot in guarded and value is not hints[slot] and not _same(value, hints[slot]):
                    return None
                values[slot] = value
        except (ArithmeticError, ValueError, IndexError):  # a new trace gives the message
            return None
        return values

    def is_guarded(self, size: Size) -> bool:
        return size.index in self._guarded

    def _new(self, hint: Any) -> Size:
        self.hints.append(hint)
        return Size(self, len(self.hints) - 1)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b or (a != a and b != b))


def _line(value: Any) -> tuple[Size | None, int, int] | None:
    """An integer as root * scale + shift."""
    value = settled(value)
    if type(value) is Size:
        return (value.line or (value, 1, 0)) if type(value.hint) is int else None
    return (None, 0, value) if type(value) is int else None


def _on_a_line(function: Callable[..., Any], a: Any, b: Any) -> Dim | None:
    """The result, if it is linear in one size: a padded window gives back the same length."""
    first, second = _line(a), _line(b)
    if not (first and second) or (root := second[0] if first[0] is None else first[0]) is None:
        return None
    (_, scale, shift), (other, rate, number) = first, second
    if function in (operator.add, operator.sub) and (other is None or other is root):
        return root.tape.linear(root, function(scale, rate), function(shift, number))
    if function is operator.mul and not (scale and rate):
        return root.tape.linear(root, scale * number + rate * shift, shift * number)
    if function is operator.floordiv and number and not rate and not scale % number:
        return root.tape.linear(root, scale // number, shift // number)
    return None


def _arithmetic(
    function: Callable[..., Any], neutral: int | None = None, swapped: bool = False
) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float | np.number):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        operands = (other, self) if swapped else (self, other)
        result = _on_a_line(function, *operands)
        return self.tape.operate(function, *operands) if result is None else result

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float | np.number):
            return NotImplemented
        if other is self:
            return function(0, 0)
        outcome = fixed(self.tape.operate(function, self, other))
        is_equal = outcome == (function is operator.eq) and function in (operator.eq, operator.ne)
        if is_equal and not isinstance(other, Size):
            self.fixed()
        return outcome

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self.tape.operate(function, self)


class Size:
    """A number, or any other value, that the inputs' sizes decide."""

    __slots__ = ("index", "line", "tape")

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index
        self.line: tuple[Size, int, int] | None = None  # as root * scale + shift, if it is that

    @property
    def hint(self) -> Any:
        """Its value in the first call. Nothing that must be right for other sizes may use it."""
        return self.tape.hints[self.index]

    def fixed(self) -> Any:
        """Its value in the first call, which the graph from now on requires."""
        self.tape.guard(self)
        return self.hint

    def resolved(self, values: Values) -> Any:
        return values[self.index]

    __add__, __radd__ = _arithmetic(operator.add, 0), _arithmetic(operator.add, 0, True)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, None, True)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1), _arithmetic(operator.mul, 1, True)
    __floordiv__ = _arithmetic(operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(operator.floordiv, None, True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, None, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, None, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, None, True)
    __abs__ = _unary(abs)
    __floor__, __ceil__, __trunc__ = _unary(math.floor), _unary(math.ceil), _unary(math.trunc)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Dim:
        return self * -1

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __repr__(self) -> str:
        return repr(self.hint)


def resolved(value: Any, values: Values) -> Any:
    """`value` for one call: with each size in it, at any depth, replaced."""
    kind = type(value)
    if kind is Size:
        return values[value.index]
    if kind is tuple or kind is list:
        return kind([each if type(each) is int else resolved(each, values) for each in value])
    if kind is dict:
        return {name: resolved(each, values) for name, each in value.items()}
    return value.resolved(values) if hasattr(value, "resolved") else value


def tape_of(value: Any) -> Tape | None:
    """That of any size in `value`, at any depth."""
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, (tape_of(each) for each in parts if type(each) is not int)), None)
    tape: Tape | None = getattr(value, "tape", None)
    return tape


def hinted(value: Any) -> Any:
    """`value` as it is in the first call."""
    tape = tape_of(value)
    return resolved(value, tape.hints) if tape else value


def settled(value: Any) -> Any:
    """A plain number in place of a size that is guarded, or of NumPy's."""
    if type(value) is Size:
        return value.hint if value.tape.is_guarded(value) else value
    return value.item() if isinstance(value, np.generic) else value


def fixed(value: Any) -> Any:
    return value.fixed() if isinstance(value, Size) else value


def least(a: Dim, b: Dim) -> Dim:
    """The minimum, with no guard on which it is."""
    tape = tape_of((a, b))
    return a if a is b else tape.operate(min, a, b) if tape else min(a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    """The maximum, with no guard on which it is."""
    tape = tape_of((a, b))
    return a if a is b else tape.operate(max, a, b) if tape else max(a, b)
