"""Weights packed for the micro-kernel: panels of a few vectors of output channels."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import weights_shape
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div, round_up
from primdispatch.core.problem import Problem
from primdispatch.core.types import ARITHMETIC
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.pool import Job
from primdispatch.jit.values import Index, Int
from primdispatch.kernels.reorder import load_transposed


@attrs.frozen(cache_hash=True)
class Panels:
    """Stored as [group][panel][tap][ic][channel of the panel].

    The last panel may have fewer vectors. Its filler lanes are computed and never stored.
    """

    isa: Isa
    vectors: int
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, p: Problem, isa: Isa) -> "Panels":
        """The width depends on the channels alone, so that all image sizes share the weights."""
        needed = ceil_div(p.oc, isa.lanes)
        widths = [vectors for _, vectors in isa.gemm_tiles]
        # A last panel of one vector would spend more on loads than on arithmetic.
        vectors = next(n for n in widths if n <= needed and (needed % n != 1 or needed > 3 * n))
        return cls(isa, vectors, weights_shape(p), p.arithmetic.name)

    @property
    def oc(self) -> int:
        return self.shape[1]

    @property
    def width(self) -> int:
        return self.vectors * self.isa.lanes

    @property
    def count(self) -> int:
        """In one group."""
        return ceil_div(self.oc, self.width)

    @property
    def padded_oc(self) -> int:
        return round_up(self.oc, self.isa.lanes)

    @property
    def depth(self) -> int:
        _, _, ic, kd, kh, kw = self.shape
        return ic * kd * kh * kw

    @property
    def size(self) -> int:
        return self.shape[0] * self.padded_oc * self.depth

    def each(self, k: Builder, first: Int, stop: Int) -> Iterator[tuple[Index, int]]:
        """Yields (first channel, channels): in a loop over whole panels, then for the last one."""
        whole, rest = divmod(self.oc, self.width)
        if whole:
            with k.loop(stop.at_most(whole), first) as panel:
                yield panel * self.width, self.width
        if rest:
            with k.when(stop > whole):
                yield whole * self.width, rest

    def packing_work(self, threads: int) -> Work:
        return Work(flops=10 * self.size, bytes=7 * self.size, threads=threads, calls=12)

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        weights, taps_last = dense_weights(weights)
        _pack_job(self, taps_last, threads)(weights, packed)


def dense_weights(weights: Array) -> tuple[Array, bool]:
    """As f32, either [oc][tap][ic] or, if the flag is set, [oc][ic][tap]. Those are not copied."""
    taps_first = weights.transpose(0, 1, 3, 4, 5, 2)
    if taps_first.flags.c_contiguous and weights.dtype == np.float32:
        return taps_first, False
    return np.ascontiguousarray(weights, np.float32), True


@functools.lru_cache(maxsize=48)
def _pack_job(panels: Panels, taps_last: bool, threads: int) -> Job:
    ic = panels.shape[2] if taps_last else panels.depth
    values = {
        "oc": panels.oc,
        "ic": ic,
        "taps": panels.depth // ic,
        "width": panels.width,
        "panels": panels.count,
    }
    return Job(_Pack(panels.isa), values, tasks=panels.shape[0] * panels.count, threads=threads)


@attrs.frozen
class _Pack:
    """One panel from [oc][ic][tap]. One kernel serves every size."""

    isa: Isa

    def emit(self, k: Builder) -> None:
        oc, ic, taps = k.arg("oc"), k.arg("ic"), k.arg("taps")
        depth, padded_oc = ic * taps, (oc + (k.lanes - 1)) // k.lanes * k.lanes
        group, panel = divmod(k.index, k.arg("panels"))
        first = panel * k.arg("width")
        width = (padded_oc - first).at_most(k.arg("width"))
        source = k.array(0) + (group * oc + first) * depth
        target = k.array(1) + (group * padded_oc + first) * depth
        smallest = ARITHMETIC["f32"].smallest_weight

        with k.loop(width, step=k.lanes) as channel:
            tap, row = Var(k.integer(0)), Var(k.integer(0))
            with k.loop(depth, step=k.lanes) as start:
                corner = source + (channel * depth + start)
                square = load_transposed(k, corner, depth, oc - first - channel, depth - start)
                with k.loop((depth - start).at_most(k.lanes)) as index:
                    vector = k.load(square + index * k.lanes)
                    vector = k.select(abs(vector) < smallest, k.zero, vector)
                    k.store(target + (row.get() * width + channel), vector)
                    wraps = tap.get().equals(taps - 1)
                    row.set(row.get() + k.select(wraps, ic + 1 - depth, ic))
                    tap.set(k.select(wraps, k.integer(0), tap.get() + 1))
