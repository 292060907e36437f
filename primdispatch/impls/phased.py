"""Any convolution algorithm as a deconvolution: it runs once for each phase of the stride.

With unit stride there is one phase, and only the weights are flipped. So the gradient of the data
gets Winograd, the FFT and the depthwise kernel too. Otherwise each phase's result goes into every
so many pixels of the destination: by a copy, unless its kernel can write there.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import cast

import attrs

from primdispatch.arrays.buffers import Shape, as_data, carve, carved_bytes
from primdispatch.arrays.parts import Parts, packing_work
from primdispatch.arrays.windows import numpy_copy
from primdispatch.core.cost import Work, total
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Algorithm, Call, Conf, Runner, Target
from primdispatch.core.phases import convolution_of, single_parts
from primdispatch.core.problem import Extent, Problem, Triple
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import itemsize
from primdispatch.desc.dtypes import Array
from primdispatch.kernels.interleaving import PartsExecutor

_MAX_PHASES = 64


def _blocks(p: Problem, size: Sequence[int]) -> Triple:
    """Every phase computes as many, so that they share buffers and kernels."""
    return cast(Triple, tuple(map(ceil_div, size, p.strides)))


@attrs.frozen
class _Executor:
    packing: Parts
    phases: tuple[tuple[Problem, Conf], ...]

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        blocks = (extent[0], *_blocks(p, extent[1:]))
        distinct = {id(conf): (conv, conf) for conv, conf in self.phases}.values()
        own = max(conf.executor.scratch_bytes(conv, blocks, threads) for conv, conf in distinct)
        return own + carved_bytes(self._buffers(p, blocks), 1)

    def build(self, p: Problem, threads: int) -> Runner:
        runners = []
        for part, (_, conf) in zip(self.packing.parts, self.phases, strict=True):
            conv, origin = convolution_of(p, part)
            conv = attrs.evolve(conv, out_size=_blocks(p, p.out_size))
            runners.append((conf.executor.build(conv, threads), origin))
        if len(runners) == 1 and self.packing.size == self.packing.packings[0].size:
            return runners[0][0]
        return functools.partial(self._run, p, runners)

    def _buffers(self, p: Problem, blocks: Extent) -> list[Shape]:
        """Of bytes, for a phase's result and for its share of each full operand."""
        dtypes = (p.dst.dtype, *(step.dtype for step in p.operand_steps if step.dtype))
        count = math.prod(blocks) * p.out_channels * (len(self.phases) > 1)
        return [(count * itemsize(dtype),) for dtype in dtypes]

    def _run(
        self,
        p: Problem,
        runners: list[tuple[Runner, Triple]],
        src: Array,
        weights: Array,
        bias: Array | None,
        dst: Array,
        operands: Sequence[Array],
        scratch: Array,
    ) -> Iterator[Call]:
        if len(runners) == 1:
            yield from runners[0][0](
                src, self.packing.piece(weights, 0), bias, dst, operands, scratch
            )
            return
        blocks, layout = (p.batch, *_blocks(p, p.out_size)), self.phases[0][1].dst_layout
        sizes, shape = self._buffers(p, blocks), (*blocks, p.out_channels)
        memory = iter(carve(scratch, sizes, scratch.dtype))
        result, dense = as_data(next(memory), shape, layout, p.dst.dtype), list(operands)
        inputs = [(result, dst)] * p.reads_dst
        for at, step in enumerate(p.operand_steps):
            if step.dtype:
                dense[at] = as_data(next(memory), shape, layout, step.dtype)
                inputs.append((dense[at], operands[at]))
        scratch = scratch[carved_bytes(sizes, 1) :]

        for index, (run, origin) in enumerate(runners):
            pixels = (slice(None), *map(slice, origin, p.out_size, p.strides))
            if (target := dst[pixels]).size:
                real = tuple(map(slice, target.shape))
                for buffer, values in inputs:
                    yield numpy_copy(buffer[real], values[pixels])
                yield from run(
                    src, self.packing.piece(weights, index), bias, result, dense, scratch
                )
                yield numpy_copy(target, result[real])


def _refusals(p: Problem) -> Iterator[Reason]:
    if (count := math.prod(p.strides)) > _MAX_PHASES:
        message = f"the stride has {count:,} phases, want at most {_MAX_PHASES}"
        yield unsupported("phases", count, _MAX_PHASES, message=message)
    axes = zip(p.kernel, p.strides, p.dilation, strict=True)
    if any(k < s or math.gcd(s, d) > 1 for k, s, d in axes):
        message = "the stride leaves outputs that no tap reaches"
        yield unsupported("gaps", p.spatial(p.strides), p.spatial(p.kernel), message=message)


def _init_conf(inner: Algorithm, p: Problem, target: Target) -> Conf | Refusal:
    reasons = {reason.code: reason for reason in _refusals(p)}
    parts = single_parts(p) if not reasons else []
    answers: dict[Triple, tuple[Problem, Conf | Refusal]] = {}  # by the phase's kernel
    phases = []
    for part in parts:
        taps = cast(Triple, tuple(run.taps for run in part))
        if taps not in answers:
            conv = attrs.evolve(convolution_of(p, part)[0], out_size=_blocks(p, p.out_size))
            answers[taps] = conv, inner.init_conf(conv, target)
        conv, answer = answers[taps]
        if isinstance(answer, Conf):
            phases.append((conv, answer))
            continue
        for reason in answer:
            in_phase = attrs.evolve(reason, message=f"in a phase, {reason.message}")
            reasons.setdefault(reason.code, in_phase if len(parts) > 1 else reason)
    if reasons:
        return tuple(reasons.values())

    confs = [conf for _, conf in phases]
    packing, first = Parts.of(p, parts, confs), confs[0]
    conf = attrs.evolve(
        first,
        summary=f"flipped weights; {first.summary}",
        executor=_Executor(packing, tuple(phases)),
        packing=packing,
        packing_work=packing_work(p, confs),
    )
    if len(parts) == 1:
        return conf
    conf = attrs.evolve(
        conf,
        summary=f"{len(parts)} phases; {first.summary}",
        work=total([conf.work for conf in confs]),
        band_multiple=cast(Triple, tuple(map(operator.mul, first.band_multiple, p.strides))),
    )
    if first.interleaves:
        return attrs.evolve(conf, executor=PartsExecutor.of(packing, confs))
    copies = 1 + p.reads_dst + sum(step.source == "full" for step in p.steps)
    copied = copies * p.dst_elements * (2 * itemsize(p.dst.dtype) + 56 / p.out_channels)
    work = total([conf.work, Work(numpy_bytes=copied, calls=6 * len(parts))])
    return attrs.evolve(conf, work=work, dst_layout=None)


def phased(inner: Algorithm) -> Algorithm:
    return attrs.evolve(inner, init_conf=functools.partial(_init_conf, inner))
