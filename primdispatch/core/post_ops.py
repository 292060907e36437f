"""The post-op formulas, written once over a few operations that each executor supplies."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

import attrs

# Where a formula's second input comes from: nowhere, the destination, or an operand that has one
# value, one per channel, or one per output.
Reach = Literal["none", "dst", "scalar", "channel", "full"]


class Math(Protocol):
    """Operations on an executor's values, which also have + - * / and comparisons.

    Where `x` is NaN, every result is NaN.
    """

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any: ...
    def at_least(self, x: Any, bound: Any) -> Any: ...
    def at_most(self, x: Any, bound: Any) -> Any: ...
    def exp(self, x: Any) -> Any: ...
    def expm1(self, x: Any) -> Any: ...
    def tanh(self, x: Any) -> Any: ...
    def erfc(self, x: Any) -> Any: ...


@attrs.frozen
class Formula:
    """The kind of one post-op: all that a kernel is compiled for."""

    function: str
    reach: Reach = "none"
    role: str | None = None  # of its second input
    rescaled: bool = False  # that input is (input - beta) * alpha
    dtype: str | None = None  # as the destination or a full operand is stored

    @property
    def is_long(self) -> bool:
        """Whether it takes tens of instructions rather than a few."""
        return self.function in ("elu", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh")


def _clip(m: Math, x: Any, low: Any, high: Any) -> Any:
    return m.at_most(m.at_least(x, low), high)


def _sigmoid(m: Math, x: Any) -> Any:
    return 1.0 / (1.0 + m.exp(-x))


def _gelu_tanh(m: Math, x: Any) -> Any:
    # (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
    return x * _sigmoid(m, x * (1.0 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))


_UNARY: dict[str, Callable[[Math, Any, Any, Any], Any]] = {
    "relu": lambda m, x, a, b: m.at_least(x, 0.0),
    "relu6": lambda m, x, a, b: _clip(m, x, 0.0, 6.0),
    "leaky_relu": lambda m, x, a, b: m.select(x > 0.0, x, x * a),
    "clip": _clip,
    "linear": lambda m, x, a, b: x * a + b,
    "elu": lambda m, x, a, b: m.select(x > 0.0, x, m.expm1(x) * a),
    "tanh": lambda m, x, a, b: m.tanh(x),
    "sigmoid": lambda m, x, a, b: _sigmoid(m, x),
    "silu": lambda m, x, a, b: x * _sigmoid(m, x * a),
    "hardswish": lambda m, x, a, b: x * _clip(m, x * a + b, 0.0, 1.0),
    "hardsigmoid": lambda m, x, a, b: _clip(m, x * a + b, 0.0, 1.0),
    "gelu": lambda m, x, a, b: x * 0.5 * m.erfc(x * -math.sqrt(0.5)),
    "gelu_tanh": lambda m, x, a, b: _gelu_tanh(m, x),
}

# In min and max, a NaN on either side gives NaN.
_BINARY: dict[str, Callable[[Math, Any, Any], Any]] = {
    "add": lambda m, x, y: x + y,
    "sub": lambda m, x, y: x - y,
    "mul": lambda m, x, y: x * y,
    "div": lambda m, x, y: x / y,
    "min": lambda m, x, y: m.select(y <= math.inf, m.at_most(x, y), y),
    "max": lambda m, x, y: m.select(y <= math.inf, m.at_least(x, y), y),
    "prelu": lambda m, x, y: m.select(x >= 0.0, x, x * y),
}


def apply_formulas(
    m: Math,
    x: Any,
    formulas: Sequence[Formula],
    parameters: Iterable[tuple[Any, Any]],
    read: Callable[[Formula], Any],
) -> Any:
    """Run `x` through the formulas. `read` gives the second input of one."""
    for formula, (alpha, beta) in zip(formulas, parameters, strict=True):
        if formula.reach == "none":
            x = _UNARY[formula.function](m, x, alpha, beta)
        else:
            y = read(formula)
            x = _BINARY[formula.function](m, x, (y - beta) * alpha if formula.rescaled else y)
    return x
