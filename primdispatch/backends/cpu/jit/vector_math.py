"""The operations that post-op formulas need, on vectors. Each is good to a few f32 roundings."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from primdispatch.backends.cpu.jit.builder import Builder
from primdispatch.backends.cpu.jit.vectors import Mask, Vec

# Adding this leaves the nearest integer, plus the exponent bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12  # so short that its multiples are exact
_EXP_LOWEST, _EXP_HIGHEST = -87.0, 89.0  # beyond these, exp is below normal or infinite
_ERFC_HIGHEST = 10.0


class VectorMath:
    def __init__(self, k: Builder) -> None:
        self._k = k

    def select(self, condition: Mask, then: Vec | float, otherwise: Vec | float) -> Vec:
        lift = self._k.zero.lift
        return self._k.select(condition, lift(then), lift(otherwise))

    def at_least(self, x: Vec, bound: Vec | float) -> Vec:
        return x.larger(bound)

    def at_most(self, x: Vec, bound: Vec | float) -> Vec:
        return x.smaller(bound)

    def exp(self, x: Vec) -> Vec:
        power, excess = self._split(x)
        return self.select(x < _EXP_LOWEST, 0.0, power * (excess + 1.0))

    def expm1(self, x: Vec) -> Vec:
        power, excess = self._split(x)
        return self.select(
            power < 4.0, power.fma(excess, power - 1.0), power * (excess + 1.0) - 1.0
        )

    def tanh(self, x: Vec) -> Vec:
        power, excess = self._split(self.at_most(x, 10.0) * 2.0)
        grown = power.fma(excess, power - 1.0)
        return grown / (grown + 2.0)

    def erfc(self, x: Vec) -> Vec:
        size = self.at_most(abs(x), _ERFC_HIGHEST)
        t = 2.0 / (size + 2.0)
        tail = self.exp(-size * size) * t * _horner(t - 0.5, _erfc_coefficients())
        return self.select(x < 0.0, 2.0 - tail, tail)

    def _split(self, x: Vec) -> tuple[Vec, Vec]:
        """exp(x) as power * (1 + excess), where power is one of 2."""
        x = self.at_most(self.at_least(x, _EXP_LOWEST), _EXP_HIGHEST)
        shifted = x.fma(1 / math.log(2), _ROUNDER)
        n = shifted - _ROUNDER
        rest = n.fma(_LN2_HIGH - math.log(2), n.fma(-_LN2_HIGH, x))
        taylor = _horner(rest, [1 / math.factorial(order) for order in range(1, 8)])
        return (shifted.bits() << 23).as_bits(), rest * taylor


def _horner(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The lowest order comes first."""
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


@functools.cache
def _erfc_coefficients() -> tuple[float, ...]:
    """erfc(x) * exp(x * x) / t is smooth in t = 2 / (x + 2), so a short polynomial fits it."""

    def smooth(offset: float) -> float:
        x = 2 / (offset + 0.5) - 2
        return math.erfc(x) * math.exp(x * x) / (offset + 0.5)

    domain = (2 / (_ERFC_HIGHEST + 2) - 0.5, 0.5)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 9, domain)
    return tuple(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))
