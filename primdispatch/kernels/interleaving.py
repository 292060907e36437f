"""Kernels that write the phases of a deconvolution straight into their pixels."""

import itertools
from collections.abc import Sequence

import attrs

from primdispatch.arrays.parts import Parts
from primdispatch.core.implementation import Conf, Runner
from primdispatch.core.phases import convolution_of, most_blocks
from primdispatch.core.problem import Extent, Problem, Triple
from primdispatch.jit.builder import Builder
from primdispatch.jit.values import Int
from primdispatch.kernels.runner import GeneratedExecutor, GeneratedRunner


def first_output(
    k: Builder, strides: Triple, image: Int, block: Sequence[Int]
) -> tuple[list[Int], Int]:
    """Of a block at (z, y, x): its position in the destination, and its pixel's index."""
    axes = zip(block, strides, "dhw", strict=True)
    z, y, x = (at * stride + k.arg(f"origin_{axis}") for at, stride, axis in axes)
    return [z, y, x], ((image * k.arg("dst_d") + z) * k.arg("dst_h") + y) * k.arg("dst_w") + x


@attrs.frozen
class PartsExecutor:
    """One job for each part, on the same arrays."""

    packing: Parts
    parts: tuple[GeneratedExecutor, ...]

    @classmethod
    def of(cls, packing: Parts, confs: Sequence[Conf]) -> "PartsExecutor":
        parts = [conf.executor for conf in confs if isinstance(conf.executor, GeneratedExecutor)]
        assert len(parts) == len(confs)
        return cls(packing, tuple(parts))

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        """Where a box starts decides whether it has one block fewer along an axis."""
        boxes = {
            (id(executor), blocks): executor
            for part, executor in zip(self.packing.parts, self.parts, strict=True)
            for blocks in itertools.product(
                *({max(1, n - 1), n} for n in most_blocks(p, part, extent[1:]))
            )
        }
        return max(
            executor.scratch_bytes(p, (extent[0], depth, height, width), threads)
            for (_, (depth, height, width)), executor in boxes.items()
        )

    def build(self, p: Problem, threads: int) -> Runner:
        jobs, scratch = [], 0
        for index, (part, executor) in enumerate(zip(self.packing.parts, self.parts, strict=True)):
            conv, origin = convolution_of(p, part)
            if min(conv.out_size) > 0:
                place = {"weights_start": self.packing.starts[index]}
                for name, values in (("origin", origin), ("dst", p.out_size)):
                    place |= {f"{name}_{axis}": n for axis, n in zip("dhw", values, strict=True)}
                conv = attrs.evolve(conv, oc=p.oc * part[0].count * part[1].count * part[2].count)
                jobs.append(executor.job(conv, threads, **place))
                scratch = max(scratch, executor.scratch_bytes(conv, conv.extent, threads))
        return GeneratedRunner(tuple(jobs), scratch)
