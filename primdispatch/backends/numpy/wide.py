"""Integer sums that are too large for f64 to hold exactly."""

from __future__ import annotations

import numpy as np

from primdispatch.core.types import converted
from primdispatch.desc.dtypes import Array


def exact_result(wrapped: Array, estimate: Array, dtype: np.dtype[np.generic]) -> Array:
    """Sums as `dtype`, from their low 64 bits and from the same sums in f64.

    The low bits are the whole sum wherever that fits s64, and the estimate tells where it does.
    """
    fits = np.abs(estimate - wrapped) < 2.0**63
    return np.where(fits, converted(wrapped, dtype), converted(estimate, dtype))
