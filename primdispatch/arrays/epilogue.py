"""Bias and post-ops on NumPy arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from primdispatch.arrays.blocked import converted
from primdispatch.core.implementation import Call
from primdispatch.core.post_ops import Step, apply_steps
from primdispatch.core.problem import Problem
from primdispatch.core.types import S32_MAX
from primdispatch.desc.dtypes import FLOATS, Array

# Arrays the size of the sums that a formula has alive at once, at most.
_TEMPORARIES = 4
_SHORT_RUN, _LONG_ROW = 32, 1 << 14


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


def finish(p: Problem, sums: Array, bias: Array | None, dst: Array, *operands: Array) -> None:
    """dst = post-ops(sums + bias). `sums` is overwritten, and may be `dst` if no step reads it."""

    def read(step: Step, index: int) -> Array:
        return (dst if step.source == "dst" else operands[index]).astype(sums.dtype, copy=False)

    if bias is not None:
        sums = sums.astype(np.float64, copy=False) if p.is_integer else sums
        sums += bias
        if p.is_integer and p.sum_bound <= S32_MAX:  # as generated code does
            np.clip(sums, -S32_MAX - 1, S32_MAX, out=sums)
    if p.is_integer and p.steps:
        sums = sums.astype(np.float32, copy=False)
    result = apply_steps(_NumpyMath(), sums, p.steps, p.step_parameters, read)
    fits = p.dst.dtype in FLOATS or (p.is_integer and p.dst.dtype == "s32" and not p.steps)
    dst[...] = result if fits else converted(result, dst.dtype)


def sums_in_dst(p: Problem) -> bool:
    """Whether the destination can hold the sums until the epilogue has run."""
    return p.dst.dtype == p.arithmetic.name and not (p.reads_dst or p.is_integer)


def temporary_bytes(p: Problem, itemsize: int) -> int:
    """What `finish` allocates for one pixel, at most, where a sum has this size."""
    per_value = _TEMPORARIES * itemsize * bool(p.steps)
    return p.out_channels * (per_value + 24 * (p.is_integer or p.dst.dtype not in FLOATS))


def calls(
    p: Problem, sums: Array, bias: Array | None, dst: Array, operands: Sequence[Array]
) -> Iterator[Call]:
    """`finish`, in fewer passes where they are simple."""
    if p.is_integer:
        yield finish, p, sums, bias, dst, *operands
        return
    if bias is not None:
        # NumPy pays for each innermost run, so make the runs longer than one pixel.
        rows = sums.shape[3] * bias.size <= _LONG_ROW and bias.size < _SHORT_RUN
        if rows and sums.flags.c_contiguous:
            yield _add_repeated, sums.reshape(-1, sums.shape[3] * bias.size), bias
        else:
            yield np.add, sums, bias, sums
    if p.steps or sums is not dst:
        yield finish, p, sums, None, dst, *operands


def _add_repeated(rows: Array, bias: Array) -> None:
    row = np.empty((rows.shape[1] // bias.size, bias.size), bias.dtype)
    row[...] = bias
    rows += row.reshape(-1)


def passes(p: Problem, bias_is_in: bool = False) -> float:
    """How often the epilogue reads or writes an array of the result's size."""
    steps = math.fsum(24 if step.is_long else 4 for step in p.steps)
    return 2 * (p.has_bias and not bias_is_in) + steps + cast_passes(p.dst.dtype)


def cast_passes(dtype: str) -> int:
    """What converting to or from this type costs NumPy, beyond a copy."""
    return {"f64": 0, "f32": 0, "f16": 8}.get(dtype, 2)
