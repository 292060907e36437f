"""A generated convolution, bound to the sizes of one problem."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from primdispatch.arrays.buffers import borrow, give_back
from primdispatch.core.implementation import Call, Runner
from primdispatch.core.problem import Extent, Problem
from primdispatch.desc.dtypes import Array
from primdispatch.host.cpu import core_budget
from primdispatch.jit.cache import Spec
from primdispatch.jit.pool import Job, float_bits, job_scratch_bytes


@attrs.frozen
class Tasks:
    """How a kernel's work on one output box is cut up."""

    count: int
    scratch_bytes: int  # of each
    values: Mapping[str, int]  # the kernel's named arguments, beyond the problem's sizes


@attrs.frozen
class GeneratedRunner:
    jobs: tuple[Job, ...]  # on the same arrays, one after another
    scratch_bytes: int

    def __call__(
        self,
        src: Array,
        weights: Array,
        bias: Array | None,
        dst: Array,
        operands: Sequence[Array],
        scratch: Array,
    ) -> list[Call]:
        assert scratch.size >= self.scratch_bytes  # generated code checks no bounds
        return [
            (job.with_scratch, scratch, src, dst, weights, bias, *operands) for job in self.jobs
        ]

    def run(
        self, src: Array, weights: Array, bias: Array | None, dst: Array, operands: Sequence[Array]
    ) -> None:
        """With scratch of its own. Only the addresses of the arrays are read."""
        scratch = borrow(self.scratch_bytes)
        for job in self.jobs:
            job.with_scratch(scratch, src, dst, weights, bias, *operands)
        give_back(scratch)

    def bound(
        self, weights: Array, bias: Array | None, operands: Sequence[Array]
    ) -> Callable[[Array, Array], None]:
        """`run` as a function of (src, dst), with the least Python in between."""
        if len(self.jobs) == 1:
            return self.jobs[0].bound(self.scratch_bytes, weights, bias, *operands)
        return lambda src, dst: self.run(src, weights, bias, dst, operands)


@attrs.frozen
class GeneratedExecutor:
    kernel: Spec
    cut: Callable[[Extent, int], Tasks]  # for an output box and a thread count
    reversible: bool = False  # bound by memory, and with no use for any order of tasks
    rename: Callable[[Problem], Mapping[str, int]] | None = None  # sizes that it sees differently

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        tasks = self.cut(extent, threads)
        return job_scratch_bytes(tasks.scratch_bytes, tasks.count, threads)

    def build(self, p: Problem, threads: int) -> Runner:
        return GeneratedRunner((self.job(p, threads),), self.scratch_bytes(p, p.extent, threads))

    def job(self, p: Problem, threads: int, **more: int) -> Job:
        """`more` are further named arguments."""
        tasks = self.cut(p.extent, threads)
        named = {"batch": p.batch, "pixels": p.pixels}
        for prefix, sizes in (("in", p.in_size), ("out", p.out_size), ("pad", p.pad_l)):
            named |= {f"{prefix}_{axis}": size for axis, size in zip("dhw", sizes, strict=True)}
        for n, (alpha, beta) in enumerate(p.step_parameters):
            named |= {f"alpha{n}": float_bits(alpha), f"beta{n}": float_bits(beta)}
        return Job(
            self.kernel,
            {**named, **(self.rename(p) if self.rename else {}), **tasks.values, **more},
            tasks=tasks.count,
            threads=min(threads, core_budget()),
            task_bytes=tasks.scratch_bytes,
            flops=p.flops,
            reversible=self.reversible,
        )
