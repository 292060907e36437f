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
    def __init__(self) -> None:
        self.hints: list[Any] = []
        self._steps: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = []
        self._known: dict[Hashable, Size] = {}
        self._guarded: set[int] = set()

    def input(self, hint: int) -> Dim:
        """The next of the integers that a call brings. 0 and 1 change too much to stay open."""
        size = self._append(None, (), hint)
        return size.fixed() if hint in (0, 1) else size

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` of the arguments, which may hold sizes at any depth. It must be pure."""
        return self._append(function, arguments, function(*resolved(arguments, self.hints)))

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`apply` for numbers, which takes no step twice."""
        operands = tuple(map(settled, operands))
        if not any(isinstance(each, Size) for each in operands):
            return function(*operands)
        key = (function, *((each.index,) if isinstance(each, Size) else each for each in operands))
        if key not in self._known:
            self._known[key] = self.apply(function, *operands)
        return self._known[key]

    def guard(self, size: Size) -> None:
        self._guarded.add(size.index)

    def values_for(self, inputs: Sequence[int]) -> Values | None:
        """The value of each size, or None if these inputs fail a guard."""
        values: list[Any] = []
        upcoming = iter(inputs)
        for index, (function, arguments) in enumerate(self._steps):
            try:
                value = function(*resolved(arguments, values)) if function else next(upcoming)
            except (ArithmeticError, ValueError, IndexError):  # a new trace gives the message
                return None
            if index in self._guarded and not _same(value, self.hints[index]):
                return None
            values.append(value)
        return values

    def is_guarded(self, size: Size) -> bool:
        return size.index in self._guarded

    def _append(self, function: Any, arguments: tuple[Any, ...], hint: Any) -> Size:
        self._steps.append((function, arguments))
        self.hints.append(hint)
        return Size(self, len(self.hints) - 1)


def _same(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def _arithmetic(
    function: Callable[..., Any], neutral: int | None = None, swapped: bool = False
) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float | np.number):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        return self.tape.operate(function, *((other, self) if swapped else (self, other)))

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float | np.number):
            return NotImplemented
        if other is self:
            return function(0, 0)
        outcome = fixed(self.tape.operate(function, self, other))
        if function is operator.eq and outcome and not isinstance(other, Size):
            self.fixed()
        return outcome

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self.tape.operate(function, self)


class Size:
    """A number, or any other value, that the inputs' sizes decide."""

    __slots__ = ("index", "tape")

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index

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
    __neg__, __abs__ = _unary(operator.neg), _unary(abs)
    __floor__, __ceil__, __trunc__ = _unary(math.floor), _unary(math.ceil), _unary(math.trunc)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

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
