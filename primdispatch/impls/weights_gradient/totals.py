"""The buffer that the gradient is summed in."""

import attrs

from primdispatch.arrays.executor import Permuted, permuted
from primdispatch.core.problem import Problem

SUBTOTAL_PIXELS = 256


def totals(p: Problem, order: str) -> Permuted:
    """In f64 where there are too many subtotals for a running sum in f32."""
    packing = permuted(p, order)
    is_long = p.pixels > SUBTOTAL_PIXELS * p.arithmetic.longest_running_sum // 2
    return attrs.evolve(packing, dtype="f64") if is_long else packing
