"""Bias, post-ops and the store. The formulas are `core.post_ops`'s, in any dialect."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.gpu.c_writer import CWriter
from primdispatch.gpu.indices import ALWAYS, Flag, Index
from primdispatch.gpu.layer import Layer
from primdispatch.gpu.writer import Writer


def _operator(symbol: str, reflected: bool = False) -> Any:
    def apply(self: "_Real", other: "_Real | float") -> "_Real":
        a, b = (other, self) if reflected else (self, other)
        form = self.math.k.dialect.divide if symbol == "/" else f"{{0}} {symbol} {{1}}"
        return self.math.named(form.format(self.math.text(a), self.math.text(b)))

    return apply


def _comparison(symbol: str) -> Any:
    return lambda self, other: f"{self.name} {symbol} {self.math.text(other)}"


def _function(name: str) -> Any:
    return lambda self, x: self.named(f"{self.k.dialect.function.format(name)}({x.name})")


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
class _Math:
    k: Writer

    exp, expm1, tanh, erfc = map(_function, ("exp", "expm1", "tanh", "erfc"))

    def named(self, text: str) -> _Real:
        return _Real(self, self.k.declare("const float", "t", text))

    def text(self, value: _Real | float) -> str:
        if isinstance(value, _Real):
            return value.name
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value))
        if math.isinf(rounded):
            return "-" * (rounded < 0) + self.k.dialect.infinity
        return self.k.dialect.real.format(repr(rounded))

    def select(self, condition: str, then: _Real | float, otherwise: _Real | float) -> _Real:
        return self.named(
            self.k.dialect.select.format(condition, self.text(then), self.text(otherwise))
        )

    def at_least(self, x: _Real, bound: _Real | float) -> _Real:
        return self.named(self.k.dialect.at_least.format(x.name, self.text(bound)))

    def at_most(self, x: _Real, bound: _Real | float) -> _Real:
        return self.named(self.k.dialect.at_most.format(x.name, self.text(bound)))


def inputs(layer: Layer) -> dict[str, Step]:
    """The arrays that the steps read, by the name of the kernel's parameter."""
    with_operands = (step for step in layer.steps if step.has_operand)
    found = {f"operand{index}": step for index, step in enumerate(with_operands)}
    sums = [step for step in layer.steps if step.source == "dst"]
    return found | {"dst": sums[0]} if sums else found


def write_steps(k: Writer, layer: Layer, x: str, values: Mapping[str, str]) -> str:
    """`values` names an f32 value for each of `inputs`."""
    m = _Math(k)

    def read(step: Step, index: int) -> _Real:
        return _Real(m, values["dst" if step.source == "dst" else f"operand{index}"])

    return m.text(apply_steps(m, _Real(m, x), layer.steps, layer.step_parameters, read))


class Epilogue:
    """For a work item's run of channels from `channel`, of which those with a flag exist."""

    def __init__(self, k: CWriter, layer: Layer, channel: Index, flags: Sequence[Flag]) -> None:
        self._k, self._layer, self._channel, self._flags = k, layer, channel, flags
        self._dst = k.buffer("dst", layer.dst_dtype, written=True)
        self._bias = k.buffer("bias", layer.sum_dtype) if layer.has_bias else None
        self._inputs = {
            name: (step, self._dst if name == "dst" else k.buffer(name, step.dtype or "f32"))
            for name, step in inputs(layer).items()
        }
        self._loaded: dict[str, list[str]] = {}
        if layer.steps:
            body, names = Writer(k.dialect), {name: name for name in self._inputs}
            body.line(f"return {write_steps(body, layer, 'x', names)};")
            parameters = ", ".join(f"float {name}" for name in ("x", *names))
            k.function(f"float post_ops({parameters})", body.lines)

    def load_constants(self) -> None:
        """Reads what is the same for every pixel. Call it once, before `store`."""
        k, flags = self._k, self._flags
        if self._bias:
            self._loaded["bias"] = k.load(self._bias, self._channel, flags)
        for name, (step, buffer) in self._inputs.items():
            if step.source == "scalar":
                self._loaded[name] = k.load(buffer, k.constant(0), [ALWAYS]) * len(flags)
            elif step.source == "channel":
                self._loaded[name] = k.load(buffer, self._channel, flags)

    def store(self, sums: Sequence[str], pixel: Index, exists: Flag) -> None:
        """`pixel` is the offset of the pixel's first channel."""
        k, layer, step = self._k, self._layer, self._layer.dst_strides[-1]
        kind = "int" if layer.is_integer else "float"
        with k.when(exists):
            at = k.let("at", pixel + self._channel * step)
            if self._bias:
                form = "saturated_sum({}, {})" if layer.is_integer else "({} + {})"
                sums = list(map(form.format, sums, self._loaded["bias"]))
            if layer.steps:
                others = [
                    self._loaded.get(name) or k.load(buffer, at, self._flags, step)
                    for name, (_, buffer) in self._inputs.items()
                ]
                sums = [f"post_ops({', '.join(each)})" for each in zip(sums, *others, strict=True)]
                kind = "float"
            results = [k.converted(value, kind, self._dst.stored) for value in sums]
            k.store(self._dst, at, results, self._flags, step)
