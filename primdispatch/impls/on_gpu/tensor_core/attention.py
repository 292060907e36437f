"""Attention on tensor cores, in Triton. A program takes a block of one head's queries."""

import functools
import math
from collections.abc import Iterator

import attrs

from primdispatch.backends.gpu.conf import gpu_conf, one_launch, power_of_two
from primdispatch.backends.gpu.indices import Index
from primdispatch.backends.gpu.source import KernelSource
from primdispatch.backends.gpu.strided import Arrays
from primdispatch.backends.gpu.triton_writer import TritonWriter, as_factor, converted
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div
from primdispatch.core.implementation import Conf
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import itemsize
from primdispatch.host.gpu import Gpu
from primdispatch.impls.on_gpu.tensor_core import hardware
from primdispatch.impls.on_gpu.tensor_core.gemm import HOPPER
from primdispatch.ops.attention import Attention

_WIDEST_BYTES = 512  # of a head's channels; more do not fit the registers
_LEAST_SIDE = 16  # of a product
_F16_HEADROOM = 14  # weights are scaled by this power of two, so that small ones keep their digits
_SPEED_IN_BYTES = 12  # its rate over the peak for plain f32, times the size of its type


def _side(count: int) -> int:
    return max(_LEAST_SIDE, power_of_two(count))


@attrs.frozen
class Blocking:
    queries: int
    keys: int  # in one step
    warps: int
    stages: int


@attrs.frozen
class TritonAttention:
    p: Attention
    blocking: Blocking
    arrays: Arrays

    def source(self, gpu: Gpu) -> KernelSource:
        p, blocking, arrays, k = self.p, self.blocking, dict(self.arrays), TritonWriter(gpu)
        rows, depth, channels = blocking.queries, _side(p.depth), _side(p.channels)
        counts = {"block": ceil_div(p.queries, rows), "head": p.heads, "image": p.batch}
        program = k.counter("program", "tl.program_id(0)", math.prod(counts.values()))
        block, head, image = k.split(program, counts)
        query = k.let("query", block * rows + k.range("row", rows, 0))
        term, channel = k.range("term", depth, 1), k.range("channel", channels, 1)
        has_query, has_channel = query < p.queries, channel < p.channels

        def factor(role: str, cells: list[Index], sizes: tuple[int, int], count: int) -> str:
            flag = (cells[2] < sizes[0]) & (cells[3] < sizes[1])
            values = k.read(role, arrays[role], cells, flag, (count, _side(sizes[1])))
            return k.declare("", role, as_factor(values, p.src.dtype))

        queries = factor("src", [image, head, query, term], (p.queries, p.depth), rows)
        k.line(f"largest = tl.zeros(({rows},), tl.float32) + {k.number(-math.inf)}")
        k.line(f"total = tl.zeros(({rows},), tl.float32)")
        k.line(f"sums = tl.zeros({(rows, channels)}, tl.float32)")
        stop = ((block + 1) * rows).at_most(p.keys) if p.is_causal else p.keys
        shared = k.let("shared_head", head // (p.heads // p.key_heads))
        with k.loop("first", stop, step=blocking.keys) as first:
            key = k.let("key_row", first + k.range("row", blocking.keys, 0))
            keys = factor("key", [image, shared, key, term], (p.keys, p.depth), blocking.keys)
            zeros = f"tl.zeros({(rows, blocking.keys)}, tl.float32)"
            k.line(f'scores = tl.dot({queries}, {keys}.T, {zeros}, input_precision="tf32")')
            self._mask(k, [image, head, query, first + k.range("column", blocking.keys, 1)])
            weights = self._weights(k)
            cells = [image, shared, key, channel]
            values = factor("value", cells, (p.keys, p.channels), blocking.keys)
            faded = "sums * fade[:, None]"
            k.line(f'sums = tl.dot({weights}, {values}, {faded}, input_precision="tf32")')
        # The largest score has a weight of at least 1, so a smaller total means that none is seen.
        x = k.declare("", "t", f"sums * (1.0 / {k.dialect.at_least.format('total', 1.0)})[:, None]")
        cells, exists, shape = (
            [image, head, query, channel],
            has_query & has_channel,
            (rows, channels),
        )
        k.load_constants(p.epilogue, channel, has_channel, (1, channels))
        x = k.through_epilogue(p.epilogue, arrays, x, cells, exists, shape)
        k.store(arrays["dst"], cells, exists, shape, x)
        return k.finish("attention", math.prod(counts.values()), blocking.warps, blocking.stages)

    def _mask(self, k: TritonWriter, cells: list[Index]) -> None:
        """Scales the scores, and gives -inf to the keys that a query does not see."""
        p, (*_, query, key), hidden = self.p, cells, k.number(-math.inf)
        k.line(f"scores = scores * {k.number(p.scale)}")
        is_seen = key < p.keys
        if p.mask:
            flag, rows = is_seen & (query < p.queries), self.blocking.queries
            if not p.mask_has_rows:
                cells, flag, rows = [*cells[:2], k.constant(0), key], is_seen, 1
            mask = k.read(
                "mask", dict(self.arrays)["mask"], cells, flag, (rows, self.blocking.keys)
            )
            if p.mask == "u8":
                k.line(f"scores = tl.where({mask} != 0, scores, {hidden})")
            else:
                k.line(f"scores = scores + {mask}.to(tl.float32)")
        if p.is_causal:
            is_seen &= query >= key
        if not is_seen.always:
            k.line(f"scores = {k.select(is_seen, 'scores', hidden)}")

    def _weights(self, k: TritonWriter) -> str:
        """Those of a step's keys. `fade` is the factor for all that was summed before."""
        dtype = self.p.src.dtype
        headroom = f" + {_F16_HEADROOM}.0" if dtype == "f16" else ""
        k.line("grown = tl.maximum(largest, tl.max(scores, 1))")
        k.line(f"base = tl.where(grown == {k.number(-math.inf)}, 0.0, grown)")
        k.line(f"weights = tl.exp2((scores - base[:, None]) * {math.log2(math.e)}{headroom})")
        k.line("fade = tl.exp(largest - base)")
        k.line("total = total * fade + tl.sum(weights, 1)")
        k.line("largest = grown")
        return k.declare("", "rounded", as_factor(converted("weights", dtype), dtype))


def _refusals(p: Attention, gpu: Gpu) -> Iterator[Reason]:
    yield from hardware.refusals(gpu, p.src.dtype, p.fpmath)
    if (widest := max(p.depth, p.channels)) > (most := _WIDEST_BYTES // itemsize(p.src.dtype)):
        yield unsupported("channels", widest, f"at most {most}")
    if p.keys > hardware.LONGEST_SUM:
        yield unsupported("reduction", p.keys, f"at most {hardware.LONGEST_SUM:,}")


def _blocking(p: Attention, gpu: Gpu) -> Blocking:
    size = itemsize(p.src.dtype)
    query_bytes, value_bytes = _side(p.depth) * size, _side(p.channels) * size
    is_wide = max(query_bytes, value_bytes) > _WIDEST_BYTES // 2
    has_many = p.batch * p.heads * (p.queries // 128) >= 4 * gpu.units
    rows = min(128 if has_many and not is_wide else 64, _side(p.queries))
    keys = min(32 if is_wide else 64, _side(p.keys))
    step_bytes = keys * (query_bytes + value_bytes + (rows * itemsize(p.mask) if p.mask else 0))
    stages = min(3, (gpu.shared_bytes // 2 - rows * query_bytes) // step_bytes)
    # Rounding to tf32 takes the factors through registers, which Hopper cannot pipeline safely.
    if size == 4 and gpu.capability >= HOPPER:
        stages = 1
    return Blocking(rows, keys, 8 if rows > 64 else 4, max(stages, 1))


def init_conf(p: Attention, gpu: Gpu) -> Conf | Refusal:
    if reasons := tuple(_refusals(p, gpu)):
        return reasons
    blocking = _blocking(p, gpu)
    return gpu_conf(
        p,
        gpu,
        one_launch(functools.partial(TritonAttention, p, blocking)),
        summary=f"{blocking.queries} queries x {blocking.keys} keys a step, {blocking.warps} warps",
        work=Work(flops=p.flops * itemsize(p.src.dtype) / _SPEED_IN_BYTES, bytes=p.data_bytes),
        fpmath="tf32" if p.src.dtype == "f32" else "strict",
    )
