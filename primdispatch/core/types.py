"""The type table. A data type is a row here, never an algorithm."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from primdispatch.core.reason import Reason, unsupported
from primdispatch.desc.dtypes import NUMPY_DTYPES


@attrs.frozen(repr=False, cache_hash=True)
class Arithmetic:
    """How the products of one source type are summed."""

    name: str  # the type of packed weights, sums and post-ops; sources are widened to it
    generated: bool  # whether the kernel generator has it
    smallest_weight: float  # smaller ones are packed as zero: subnormals run 100 times slower
    longest_running_sum: int  # terms that cannot drift past the tolerance, even if all are equal

    def __repr__(self) -> str:
        return self.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self.name]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


F32 = Arithmetic("f32", True, float(np.finfo(np.float32).tiny), 1024)
F64 = Arithmetic("f64", False, 0.0, 16384)

ARITHMETIC = {"f64": F64, "f32": F32, "f16": F32, "bf16": F32}

# The promised relative L2 error against float64.
TOLERANCE = {"f64": 1e-12, "f32": 2e-5, "f16": 1e-3, "bf16": 8e-3}


def running_sum_refusals(terms: int, arithmetic: Arithmetic) -> Iterator[Reason]:
    """For executors that add this many products one after another, with no subtotals."""
    if terms > (most := arithmetic.longest_running_sum):
        message = f"a running sum of {terms:,} terms would lose accuracy, want at most {most:,}"
        yield unsupported("reduction", terms, most, message=message)
