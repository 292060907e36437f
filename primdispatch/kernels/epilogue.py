"""Bias, post-ops and the store, on sums that are still in registers."""

from collections.abc import Callable

import attrs

from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.core.problem import Problem
from primdispatch.jit.builder import Builder, Lanes
from primdispatch.jit.values import Index, Vec
from primdispatch.jit.vector_math import VectorMath

# The arrays of every convolution kernel.
SRC, DST, WEIGHTS, BIAS, FIRST_OPERAND = range(5)


@attrs.frozen
class Epilogue:
    has_bias: bool
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, p: Problem) -> "Epilogue":
        return cls(p.has_bias, p.steps)

    @property
    def is_long(self) -> bool:
        """Too long to repeat for each vector of a tile: emit it once, in a loop."""
        return len(self.steps) > 3 or any(step.is_long for step in self.steps)

    @property
    def per_channel_arrays(self) -> list[int]:
        operands = enumerate((step for step in self.steps if step.has_operand), FIRST_OPERAND)
        return [BIAS] * self.has_bias + [at for at, step in operands if step.source == "channel"]

    @property
    def operations(self) -> int:
        """Vector instructions for one result."""
        return 1 + self.has_bias + sum(28 if step.is_long else 2 for step in self.steps)

    def store(
        self, k: Builder, sums: Vec, offset: Index, per_channel: Callable[[int], Vec], lanes: Lanes
    ) -> None:
        """`offset` is in the destination, and so in full operands too.

        `per_channel` reads the lanes' values from the one of `per_channel_arrays` that it is given.
        """

        def read(step: Step, index: int) -> Vec:
            position = DST if step.source == "dst" else FIRST_OPERAND + index
            if step.source == "channel":
                return per_channel(position)
            array = k.array(position)
            return k.broadcast(array) if step.source == "scalar" else k.load(array + offset, lanes)

        if self.has_bias:
            sums = sums + per_channel(BIAS)
        parameters = (
            (k.float_arg(f"alpha{n}"), k.float_arg(f"beta{n}")) for n in range(len(self.steps))
        )
        result = apply_steps(VectorMath(k), sums, self.steps, parameters, read)
        k.store(k.array(DST) + offset, result, lanes)

    def store_channels(
        self, k: Builder, sums: Vec, pixel: Index, channel: Index, lanes: Lanes
    ) -> None:
        """The lanes are consecutive channels of the pixel that starts at offset `pixel`."""
        self.store(k, sums, pixel + channel, lambda at: k.load(k.array(at) + channel, lanes), lanes)
