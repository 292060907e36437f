"""Bias and post-ops on NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import Array

# Arrays the size of the sums that a formula has alive at once, at most.
TEMPORARIES = 4
_LONG_ROW = 4096


class _NumpyMath:
    select = staticmethod(np.where)
    at_least = staticmethod(np.maximum)
    at_most = staticmethod(np.minimum)
    exp = staticmethod(np.exp)
    expm1 = staticmethod(np.expm1)
    tanh = staticmethod(np.tanh)

    @staticmethod
    def erfc(x: Any) -> Any:
        from scipy.special import erfc

        return erfc(x)


def finish(
    p: Problem, sums: Array, bias: Array | None, dst: Array, operands: Sequence[Array]
) -> None:
    """dst = post-ops(sums + bias). `sums` is overwritten, and may be `dst` if no step reads it."""

    def read(step: Step, index: int) -> Array:
        return (dst if step.source == "dst" else operands[index]).astype(sums.dtype, copy=False)

    if bias is not None:
        _add_bias(sums, bias)
    result = apply_steps(_NumpyMath(), sums, p.steps, p.step_parameters, read)
    if result is not dst:
        np.copyto(dst, result, casting="unsafe")


def _add_bias(sums: Array, bias: Array) -> None:
    # NumPy pays for each innermost run, so make the runs longer than one pixel.
    repeats = _LONG_ROW // bias.size
    if sums.flags.c_contiguous and repeats > 1 and sums.size > 8 * _LONG_ROW:
        row = np.empty((repeats, bias.size), bias.dtype)
        row[...] = bias
        flat = sums.reshape(-1)
        whole = flat.size - flat.size % row.size
        body, rest = flat[:whole].reshape(-1, row.size), flat[whole:]
        body += row.reshape(-1)
        rest += row.reshape(-1)[: rest.size]
    else:
        sums += bias


def passes(p: Problem) -> float:
    """How often the epilogue reads or writes an array of the result's size."""
    steps = math.fsum(24 if step.is_long else 4 for step in p.steps)
    return 1.5 * p.has_bias + steps
