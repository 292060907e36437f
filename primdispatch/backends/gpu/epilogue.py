"""Bias, post-ops and the store. The formulas are `core.post_ops`'s, in any dialect."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from primdispatch.backends.gpu.c_writer import CWriter
from primdispatch.backends.gpu.indices import ALWAYS, Flag, Index
from primdispatch.backends.gpu.layer import Layer
from primdispatch.backends.gpu.writer import Writer
from primdispatch.core.post_ops import Formula, Math, apply_formulas


def _operator(symbol: str, reflected: bool = False) -> Any:
    def apply(self: "_Real", other: "_Real | float") -> "_Real":
        a, b = (other, self) if reflected else (self, other)
        form = self.math.k.dialect.divide if symbol == "/" else f"{{0}} {symbol} {{1}}"
        return self.math.named(form.format(self.math.text(a), self.math.text(b)))

    return apply


def _comparison(symbol: str) -> Any:
    return lambda self, other: f"{self.name} {symbol} {self.math.text(other)}"


@attrs.frozen
class _Real:
    math: "_Math"
    name: str

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __mul__ = _operator("-"), _operator("*")
    __rmul__ = _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __le__, __gt__, __ge__ = map(_comparison, ("<=", ">", ">="))

    def __neg__(self) -> "_Real":
        return self.math.named(f"-{self.name}")


@attrs.frozen
class _Math(Math):
    k: Writer

    def function(self, name: str, x: _Real) -> _Real:
        dialect = self.k.dialect
        spelt = dialect.absolute if name == "fabs" else dialect.function.format(name)
        return self.named(f"{spelt}({x.name})")

    def named(self, text: str) -> _Real:
        return _Real(self, self.k.declare("const float", "t", text))

    def text(self, value: _Real | float) -> str:
        if isinstance(value, _Real):
            return value.name
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value))
        if math.isinf(rounded):
            infinity = self.k.dialect.infinity
            return infinity if rounded > 0 else f"-{infinity}"
        return self.k.dialect.real.format(repr(rounded))

    def select(self, condition: str, then: _Real | float, otherwise: _Real | float) -> _Real:
        return self.named(
            self.k.dialect.select.format(condition, self.text(then), self.text(otherwise))
        )

    def at_least(self, x: _Real, bound: _Real | float) -> _Real:
        return self.named(self.k.dialect.at_least.format(x.name, self.text(bound)))

    def at_most(self, x: _Real, bound: _Real | float) -> _Real:
        return self.named(self.k.dialect.at_most.format(x.name, self.text(bound)))


def inputs(layer: Layer) -> dict[str, Formula]:
    """The formulas that read an array, by its role, which is the kernel's parameter."""
    return {formula.role: formula for formula in layer.epilogue.formulas if formula.role}


def write_formulas(k: Writer, layer: Layer, x: str, values: Mapping[str, str]) -> str:
    """`values` names an f32 value for each of `inputs`."""
    m, epilogue = _Math(k), layer.epilogue

    def read(formula: Formula) -> _Real:
        return _Real(m, values[str(formula.role)])

    return m.text(apply_formulas(m, _Real(m, x), epilogue.formulas, epilogue.parameters, read))


class RunEpilogue:
    """For a work item's run of channels from `channel`, of which those with a flag exist."""

    def __init__(self, k: CWriter, layer: Layer, channel: Index, flags: Sequence[Flag]) -> None:
        self._k, self._layer, self._channel, self._flags = k, layer, channel, flags
        self._dst = k.buffer("dst", layer.dst_dtype, written=True)
        self._bias = k.buffer("bias", layer.sum_dtype) if layer.epilogue.has_bias else None
        self._inputs = {
            name: (formula, self._dst if name == "dst" else k.buffer(name, formula.dtype or "f32"))
            for name, formula in inputs(layer).items()
        }
        self._biases: list[str] = []
        self._loaded: dict[str, list[str]] = {}
        if layer.epilogue.formulas:
            body, names = Writer(k.dialect), {name: name for name in self._inputs}
            body.line(f"return {write_formulas(body, layer, 'x', names)};")
            parameters = ", ".join(f"float {name}" for name in ("x", *names))
            k.function(f"float post_ops({parameters})", body.lines)

    def load_constants(self) -> None:
        """Reads what is the same for every pixel. Call it once, before `store`."""
        k, flags = self._k, self._flags
        if self._bias:
            self._biases = k.load(self._bias, self._channel, flags)
        for name, (formula, buffer) in self._inputs.items():
            if formula.reach == "scalar":
                self._loaded[name] = k.load(buffer, k.constant(0), [ALWAYS]) * len(flags)
            elif formula.reach == "channel":
                self._loaded[name] = k.load(buffer, self._channel, flags)

    def store(self, sums: Sequence[str], pixel: Index, exists: Flag) -> None:
        """`pixel` is the offset of the pixel's first channel."""
        k, layer, step = self._k, self._layer, self._layer.dst_strides[-1]
        kind = "int" if layer.is_integer else "float"
        with k.when(exists):
            at = k.let("at", pixel + self._channel * step)
            if self._bias:
                form = "saturated_sum({}, {})" if layer.is_integer else "({} + {})"
                sums = list(map(form.format, sums, self._biases))
            if layer.epilogue.formulas:
                others = [
                    self._loaded.get(name) or k.load(buffer, at, self._flags, step)
                    for name, (_, buffer) in self._inputs.items()
                ]
                sums = [f"post_ops({', '.join(each)})" for each in zip(sums, *others, strict=True)]
                kind = "float"
            results = [k.converted(value, kind, self._dst.stored) for value in sums]
            k.store(self._dst, at, results, self._flags, step)
