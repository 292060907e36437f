"""The loops around a tile's products.

A run is what the tensor cores add by themselves, from zero. Most tiles take one. A long sum takes
one for each subtotal, and plain f32 adds those up. With split weights, a run multiplies the source
by the high and the middle parts at once; the low parts, if there are any, take runs of their own.

Only the products may write a run's sums. If anything else does, Triton 3.6 can leave out a wait.
"""

from collections.abc import Callable
from typing import NamedTuple

from primdispatch.backends.gpu.indices import Index
from primdispatch.backends.gpu.split import HIGH, MIDDLE
from primdispatch.backends.gpu.writer import Writer
from primdispatch.impls.on_gpu.tensor_core.gemm import ImplicitGemm

_FLATTENED = ", flatten=True"  # the next run's loads start before this one ends
# A flat loop over two accumulators waits for each product. On an H200 only short sums gain.
_FEW_STEPS = 4


class Run(NamedTuple):
    tile: Index
    subtotal: Index
    parts: dict[str, Index]  # for the name of each accumulator, its part of the weights


def write_runs(
    k: Writer,
    gemm: ImplicitGemm,
    first: Index,
    has_low_parts: Index,
    write_products: Callable[[Run], None],
    write_epilogue: Callable[[Index, str], None],
) -> None:
    """The program starts at the tile `first`. `write_epilogue` gets a tile, and its sums' name."""
    programs, zero = gemm.programs, k.constant(0)
    shape = (gemm.columns, gemm.rows) if gemm.swapped else (gemm.rows, gemm.columns)
    zeros = f"tl.zeros({shape}, tl.float32)"
    if gemm.accumulators == 1:
        with k.loop("tile", gemm.tiles, first, programs, options=_FLATTENED) as tile:
            k.line(f"sums = {zeros}")
            write_products(Run(tile, zero, {"sums": zero}))
            write_epilogue(tile, "sums")
        return

    is_resident = programs < gemm.tiles
    runs = k.let("runs", (has_low_parts + 1) * gemm.subtotals)
    own_tiles = (gemm.tiles + programs - 1 - first) // programs
    turns = k.let("turns", own_tiles * runs)
    k.line(f"totals = {zeros}")
    is_flat = gemm.box and (not gemm.splits_weights or gemm.steps <= _FEW_STEPS)
    with k.loop("turn", turns, options=_FLATTENED if is_flat else "") as turn:
        run, own_tile = turn, zero
        if is_resident:
            run, own_tile = k.split(turn, {"run": runs, "own_tile": own_tiles})
        subtotal, is_low = k.split(run, {"subtotal": gemm.subtotals, "is_low": 2})
        tile = k.let("tile", (first + own_tile * programs).within(0, gemm.tiles - 1))
        parts, added = {"sums": zero}, "sums"
        if gemm.splits_weights:
            parts = {"sums": k.constant(HIGH), "lower": is_low + MIDDLE}
            # A lower part may be 0 where the weight is not, and must not make NaN of an Inf.
            added = 'tl.where(tl.abs(lower) < float("inf"), lower, 0.0)'
            added += f" + tl.where({is_low} == 0, sums, 0.0)"
        for name in parts:
            k.line(f"{name} = {zeros}")
        write_products(Run(tile, subtotal, parts))
        k.line(f"totals += {added}")
        if is_resident:
            is_last = k.flag("is_last", run + 1 >= runs)
            with k.when(is_last):
                write_epilogue(tile, "totals")
            # Triton cannot flatten a loop that ends with a branch.
            k.line(f"totals = tl.where({is_last.text(k.dialect)}, 0.0, totals)")
    if not is_resident:
        write_epilogue(first, "totals")
