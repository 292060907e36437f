"""The names of the data types, and their NumPy equivalents."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from primdispatch.desc.checks import shown
from primdispatch.errors import InvalidArguments

Array = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "s32": np.dtype(np.int32),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
}
FLOATS = ("f64", "f32", "f16", "bf16")
BYTES = ("s8", "u8")
NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def dtype_name(argument: str, value: Any) -> str:
    """Our name for a type that is given by that name or as a NumPy dtype."""
    if isinstance(value, str) and value.lower() in NUMPY_DTYPES:
        return value.lower()
    try:
        # NumPy would read both as float64, but our names count bits, so f8 means something else.
        if value is not None and not (isinstance(value, str) and value == "f8"):
            return NAMES[np.dtype(value)]
    except (TypeError, ValueError, SyntaxError, KeyError):
        pass
    raise InvalidArguments(
        f"{argument} cannot be {shown(value)}; choose from {', '.join(NUMPY_DTYPES)}"
    )
