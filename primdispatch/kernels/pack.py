"""The generated code that packs weights of any type into panels."""

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from primdispatch.arrays.buffers import Shape
from primdispatch.core.counting import ceil_div
from primdispatch.core.types import SMALLEST_WEIGHT
from primdispatch.desc.dtypes import NAMES, Array
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.pool import Job, job_scratch_bytes
from primdispatch.jit.storage import STORAGE
from primdispatch.jit.values import Int, Ptr
from primdispatch.jit.vectors import Vec
from primdispatch.kernels.products import Product
from primdispatch.kernels.reorder import load_transposed

_TYPES = {dtype: name for dtype, name in NAMES.items() if name in STORAGE} | {np.dtype("i2"): "s16"}
# Dense orders of (g, oc, ic, kd, kh, kw), with t for the taps. Any other is gathered.
_ORDERS = {"goti": (0, 1, 3, 4, 5, 2), "gtio": (0, 3, 4, 5, 2, 1), "goit": (0, 1, 2, 3, 4, 5)}
_READERS = {"goti": "transpose", "gtio": "copy", "goit": "transpose"}
_ROWS_AHEAD = 12


def pack_panels(
    isa: Isa, product: Product, width: int, run: int, weights: Array, packed: Array, threads: int
) -> None:
    if weights.dtype not in _TYPES or not weights.flags.aligned:
        weights = weights.astype(weights.dtype if weights.dtype in _TYPES else np.float32)
    order = next(
        (name for name, axes in _ORDERS.items() if weights.transpose(axes).flags.c_contiguous), ""
    )
    spec = _Pack(isa, product, _TYPES[weights.dtype], _READERS.get(order, "gather"))
    steps = tuple(stride // weights.itemsize for stride in weights.strides)
    _job(spec, weights.shape, steps, order, width, run, threads)(weights, packed)


@functools.lru_cache(maxsize=48)
def _job(
    spec: "_Pack", shape: Shape, steps: Shape, order: str, width: int, run: int, threads: int
) -> Callable[[Array, Array], None]:
    groups, oc, depth, product = shape[0], shape[1], math.prod(shape[2:]), spec.product
    ic, panels = depth if order == "goti" else shape[2], ceil_div(oc, width)
    values = {
        "oc": oc,
        "ic": ic,
        "taps": depth // ic,
        "width": width,
        "panels": panels,
        "run": run,
        "rows": depth // run * ceil_div(run, product.terms) + product.is_offset,
        **{f"step_{axis}": step for axis, step in zip("goidhw", steps, strict=True)},
        **{f"size_{axis}": size for axis, size in zip("dhw", shape[3:], strict=True)},
    }
    tasks, task_bytes = groups * panels, 4 * spec.isa.lanes * depth * product.is_integer
    flops = 100 * math.prod(shape)  # take as long as filling fresh memory does
    job = Job(spec, values, tasks=tasks, threads=threads, task_bytes=task_bytes, flops=flops)
    return job.bound(job_scratch_bytes(task_bytes, tasks, threads))


@attrs.frozen
class _Pack:
    """One panel, a vector of channels at a time. One kernel serves every size."""

    isa: Isa
    product: Product
    dtype: str
    reader: str

    def emit(self, k: Builder) -> None:
        oc, depth = k.arg("oc"), k.arg("ic") * k.arg("taps")
        padded_oc = (oc + (k.lanes - 1)) // k.lanes * k.lanes
        group, panel = divmod(k.index, k.arg("panels"))
        first = panel * k.arg("width")
        width = (padded_oc - first).at_most(k.arg("width"))
        source = k.array(0, self.dtype) + group * k.arg("step_g")
        target = k.array(1) + (group * padded_oc + first) * k.arg("rows")

        with k.loop(width, step=k.lanes) as channel:

            def put(row: Int, vector: Vec) -> None:
                if self.product.is_integer:  # exact as f32, until they are joined into words
                    k.store(k.scratch + row * k.lanes, vector)
                else:
                    is_tiny = abs(vector) < SMALLEST_WEIGHT["f32"]
                    k.store(target + (row * width + channel), is_tiny.select(k.zero, vector))

            read = {"copy": self._copy, "transpose": self._transpose, "gather": self._gather}[
                self.reader
            ]
            read(k, source, first + channel, depth, put)
            if self.product.is_integer:
                self._join(k, target + channel, width, depth)

    def _copy(
        self, k: Builder, source: Ptr, channel: Int, depth: Int, put: Callable[[Int, Vec], None]
    ) -> None:
        oc = k.arg("oc")
        for lanes in k.some_lanes(source, oc - channel):
            with k.loop(depth) as row:
                at = source + (row * oc + channel)
                k.prefetch(at + (oc * _ROWS_AHEAD + (k.lanes - 1)))
                put(row, k.load(at, lanes))

    def _transpose(
        self, k: Builder, source: Ptr, channel: Int, depth: Int, put: Callable[[Int, Vec], None]
    ) -> None:
        ic, taps = k.arg("ic"), k.arg("taps")
        tap, row = Var(k.integer(0)), Var(k.integer(0))
        with k.loop(depth, step=k.lanes) as start:
            corner = source + (channel * depth + start)
            square = load_transposed(k, corner, depth, k.arg("oc") - channel, depth - start)
            with k.loop((depth - start).at_most(k.lanes)) as index:
                put(row.get(), k.load(square + index * k.lanes))
                wraps = tap.get().equals(taps - 1)
                row.set(row.get() + k.select(wraps, ic + 1 - depth, ic))
                tap.set(k.select(wraps, k.integer(0), tap.get() + 1))

    def _gather(
        self, k: Builder, source: Ptr, channel: Int, depth: Int, put: Callable[[Int, Vec], None]
    ) -> None:
        with k.loop(k.arg("ic")) as i:
            row = Var(i)
            with (
                k.loop(k.arg("size_d")) as z,
                k.loop(k.arg("size_h")) as y,
                k.loop(k.arg("size_w")) as x,
            ):
                at = source
                for axis, index in zip("oidhw", (channel, i, z, y, x), strict=True):
                    at += index * k.arg(f"step_{axis}")
                put(row.get(), k.gather(at, k.arg("step_o"), k.arg("oc") - channel))
                row.set(row.get() + k.arg("ic"))

    def _join(self, k: Builder, column: Ptr, width: Int, depth: Int) -> None:
        """From the rows in scratch to words, whose first term has the lowest bits."""
        terms, run, zero = self.product.terms, k.arg("run"), k.zero.bits()
        bits, target, total = 32 // terms, Var(column), Var(zero)
        with k.loop(depth, step=run) as start, k.loop(run, step=terms) as first:
            word = zero
            for n in range(terms):
                row = start + (first + n).at_most(run - 1)
                term = k.select(
                    first + n < run, k.load(k.scratch + row * k.lanes).to_integers(), zero
                )
                word |= (term & ((1 << bits) - 1)) << (bits * n)
                total.set(total.get() + term)
            k.store(target.get(), word.as_bits())
            target.set(target.get() + width)
        if self.product.is_offset:
            k.store(target.get(), total.get().as_bits())
