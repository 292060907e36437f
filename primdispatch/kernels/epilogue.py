"""Bias, post-ops and the store, on sums that are still in registers."""

from collections.abc import Callable

import attrs

from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.core.problem import Problem
from primdispatch.jit.builder import Builder, Lanes
from primdispatch.jit.storage import as_floats
from primdispatch.jit.values import Index, Ptr
from primdispatch.jit.vector_math import VectorMath
from primdispatch.jit.vectors import IntVec, Vec

# The arrays of every convolution kernel.
SRC, DST, WEIGHTS, BIAS, FIRST_OPERAND = range(5)


@attrs.frozen
class Epilogue:
    has_bias: bool
    steps: tuple[Step, ...]
    is_integer: bool  # then the sums are whole numbers, and the bias is s32
    dtype: str  # of the destination

    @classmethod
    def of(cls, p: Problem) -> "Epilogue":
        return cls(p.has_bias, p.steps, p.is_integer, p.dst.dtype)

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
        store = {"f32": 1, "f16": 2, "s32": 1}.get(self.dtype, 7)
        return store + self.has_bias + sum(28 if step.is_long else 2 for step in self.steps)

    def store(
        self,
        k: Builder,
        sums: Vec | IntVec,
        offset: Index,
        per_channel: Callable[[int], Vec],
        lanes: Lanes,
    ) -> None:
        """`offset` is in the destination, and so in full operands too."""
        result = self.result(k, sums, lambda array: k.load(array + offset, lanes), per_channel)
        k.store(k.array(DST, self.dtype) + offset, result, lanes)

    def result(
        self,
        k: Builder,
        sums: Vec | IntVec,
        per_output: Callable[[Ptr], Vec],
        per_channel: Callable[[int], Vec],
    ) -> Vec | IntVec:
        """`per_output` reads the lanes' values from an array that is laid out as the destination.

        `per_channel` reads them from the one of `per_channel_arrays` that it is given, as f32 or,
        for an integer bias, as if they were.
        """

        def read(step: Step, index: int) -> Vec:
            position = DST if step.source == "dst" else FIRST_OPERAND + index
            if step.source == "channel":
                return per_channel(position)
            array = k.array(position, step.dtype or "f32")
            return k.broadcast(array) if step.source == "scalar" else per_output(array)

        if self.is_integer and isinstance(sums, Vec) and (self.has_bias or not self.steps):
            sums = sums.to_integers()
        if self.has_bias:
            bias = per_channel(BIAS)
            sums = sums + bias if isinstance(sums, Vec) else sums.saturating_add(bias.bits())
        parameters = (
            (k.float_arg(f"alpha{n}"), k.float_arg(f"beta{n}")) for n in range(len(self.steps))
        )
        if self.steps:
            sums = apply_steps(VectorMath(k), as_floats(sums), self.steps, parameters, read)
        return sums

    def store_channels(
        self, k: Builder, sums: Vec | IntVec, pixel: Index, channel: Index, lanes: Lanes
    ) -> None:
        """The lanes are consecutive channels of the pixel that starts at offset `pixel`."""
        self.store(k, sums, pixel + channel, lambda at: k.load(k.array(at) + channel, lanes), lanes)
