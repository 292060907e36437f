"""The gradient of the weights on generated code: its tasks and its cost."""

import attrs

from primdispatch.arrays.executor import Permuted
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div, even_block, round_up, useful_threads
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.host.isa import Isa
from primdispatch.impls.weights_gradient.kernel import Channelwise, Operands, Products
from primdispatch.impls.weights_gradient.totals import SUBTOTAL_PIXELS, totals
from primdispatch.kernels.indirection import Indirect
from primdispatch.kernels.microkernel import choose_rows, micro_kernel
from primdispatch.kernels.panels import Panels
from primdispatch.kernels.products import FLOATS
from primdispatch.kernels.runner import GeneratedExecutor, Tasks
from primdispatch.kernels.source import Source

_BAND_FLOPS = 2e10  # a task runs over a whole band, and Python sees Ctrl-C only between them
_MOST_PANELS = 4  # of a task: their copies stay in L2
_SLAB_TILES = 8
_TABLE_FLOATS = 1 << 18


def _operands(p: Problem, rows: Indirect, packing: Permuted) -> Operands:
    pixels = max(1, min(SUBTOTAL_PIXELS, _TABLE_FLOATS // rows.pixel_floats))
    dtype = packing.dtype if pixels == SUBTOTAL_PIXELS else "f64"
    return Operands(Source.of(p), rows, pixels, p.dst.dtype, p.out_channels, dtype)


def _conf(
    p: Problem,
    target: Target,
    summary: str,
    executor: GeneratedExecutor,
    packing: Permuted,
    flops: float,
) -> Conf:
    tasks = executor.cut(p.extent, target.threads)
    band = int(p.data_bytes * _BAND_FLOPS * target.threads / max(flops, 1))
    return Conf(
        summary=summary,
        executor=executor,
        packing=packing,
        packing_work=Work(calls=0),
        work=Work(
            flops=flops, bytes=p.data_bytes, threads=useful_threads(tasks.count, target.threads)
        ),
        band_bytes=band + executor.scratch_bytes(p, p.extent, target.threads)
        if band < p.data_bytes
        else None,
    )


def gemm_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    rows, packing = Indirect.of(p), totals(p, "gidhwo")
    operands = _operands(p, rows, packing)
    panels = Panels.of(p, isa, FLOATS, 1, operands.pixels).of_one_group
    height = choose_rows(isa, panels.vectors, rows.run)
    micro = micro_kernel(
        isa, FLOATS, height, panels.vectors, 1, SUBTOTAL_PIXELS, 1, target.l2_bytes
    )
    slab = height * even_block(ceil_div(rows.run, height), _SLAB_TILES)
    kernel = Products(operands, panels, micro, slab)
    units = rows.taps * ceil_div(rows.run, slab)

    def cut(extent: Extent, threads: int) -> Tasks:
        block_panels = even_block(panels.count, _MOST_PANELS)
        columns = p.groups * ceil_div(panels.count, block_panels)
        block_units = ceil_div(units, 1 if columns % threads == 0 else threads)
        values = {
            "block_panels": block_panels,
            "panel_blocks": columns // p.groups,
            "block_units": block_units,
            "groups": p.groups,
        }
        return Tasks(
            columns * ceil_div(units, block_units), 4 * kernel.scratch_floats(block_panels), values
        )

    per_pixel = rows.taps * round_up(rows.run, height) * panels.padded_oc
    per_pixel = int(per_pixel * micro.time_per_product(panels.vectors)) + 8 * isa.lanes * units
    summary = f"GEMM over pixels, tiles of {height}x{min(panels.width, panels.padded_oc)}"
    packing = attrs.evolve(packing, dtype=operands.totals)
    flops = 2.2 * p.pixels * p.groups * per_pixel
    return _conf(p, target, summary, GeneratedExecutor(kernel, cut), packing, flops)


def depthwise_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    rows, packing = Indirect(p.groups, 1, p.kernel, p.strides, p.dilation), totals(p, "dhwgio")
    operands, vectors = _operands(p, rows, packing), ceil_div(p.groups, isa.lanes)
    taps = even_block(p.taps, 9)
    fewest = ceil_div(vectors, max(1, min(4, (isa.registers - 5) // taps)))
    kernel = Channelwise(isa, operands, taps, ceil_div(vectors, round_up(fewest, target.threads)))
    pieces = ceil_div(vectors, kernel.vectors)

    def cut(extent: Extent, threads: int) -> Tasks:
        block = ceil_div(pieces, threads)
        return Tasks(ceil_div(pieces, block), 4 * operands.table_floats, {"block": block})

    packing = attrs.evolve(packing, dtype=operands.totals)
    flops = 2 * p.pixels * p.taps * isa.lanes * (3 * vectors + 12)
    return _conf(p, target, "channels in the lanes", GeneratedExecutor(kernel, cut), packing, flops)
