"""Bias, post-ops and the store, on sums that are still in registers."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from primdispatch.core.implementation import Runner
from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array
from primdispatch.jit.builder import Builder, Lanes
from primdispatch.jit.cache import Spec
from primdispatch.jit.pool import Job, float_bits
from primdispatch.jit.values import Index, Ptr, Vec
from primdispatch.jit.vector_math import VectorMath

# The arrays of every convolution kernel.
SRC, WEIGHTS, DST, BIAS, FIRST_OPERAND = range(5)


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
    def operations(self) -> int:
        """Vector instructions for one result."""
        return 1 + self.has_bias + sum(28 if step.is_long else 2 for step in self.steps)

    def store(
        self, k: Builder, sums: Vec, offset: Index, per_channel: Callable[[Ptr], Vec], lanes: Lanes
    ) -> None:
        """`offset` is in the destination, and so in full operands too.

        `per_channel` reads, from an array of one value per channel, those that go with the lanes.
        """

        def read(step: Step, index: int) -> Vec:
            array = k.array(DST if step.source == "dst" else FIRST_OPERAND + index)
            if step.source == "scalar":
                return k.broadcast(array)
            return per_channel(array) if step.source == "channel" else k.load(array + offset, lanes)

        if self.has_bias:
            sums = sums + per_channel(k.array(BIAS))
        parameters = (
            (k.float_arg(f"alpha{n}"), k.float_arg(f"beta{n}")) for n in range(len(self.steps))
        )
        result = apply_steps(VectorMath(k), sums, self.steps, parameters, read)
        k.store(k.array(DST) + offset, result, lanes)

    def store_channels(self, k: Builder, sums: Vec, pixel: Index, channel: Index, lanes: Lanes) -> None:
        """The lanes are consecutive channels of the pixel that starts at offset `pixel`."""
        self.store(k, sums, pixel + channel, lambda array: k.load(array + channel, lanes), lanes)


def convolution_runner(
    spec: Spec, p: Problem, values: Mapping[str, int], tasks: int, task_bytes: int, threads: int
) -> Runner:
    """Bind a kernel to the problem's sizes, its post-ops' parameters and `values`."""
    named = {"batch": p.batch, "pixels": p.pixels}
    for prefix, sizes in (("in", p.in_size), ("out", p.out_size), ("pad", p.pad_l)):
        named |= {f"{prefix}_{axis}": size for axis, size in zip("dhw", sizes, strict=True)}
    for n, (alpha, beta) in enumerate(p.step_parameters):
        named |= {f"alpha{n}": float_bits(alpha), f"beta{n}": float_bits(beta)}
    job = Job(
        spec,
        {**named, **values},
        tasks=tasks,
        threads=threads,
        arrays=FIRST_OPERAND + sum(step.has_operand for step in p.steps),
        task_bytes=task_bytes,
        flops=p.flops,
    )

    def run(
        src: Array,
        weights: Array,
        bias: Array | None,
        dst: Array,
        operands: Sequence[Array],
        scratch: Array,
    ) -> None:
        job(src, weights, dst, bias, *operands, scratch=scratch)

    return run
