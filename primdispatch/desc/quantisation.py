"""Checking scales and zero points. Each may come as a number, a list, an array or a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from primdispatch.desc import checks
from primdispatch.desc.dtypes import FLOATS, NUMPY_DTYPES
from primdispatch.errors import InvalidArguments

_LARGEST_SCALE = float(np.finfo(np.float32).max)


def _listed(name: str, value: Any) -> list[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if checks.is_sequence(values) else [values]
    if not values:
        raise InvalidArguments(f"{name} is empty")
    return values


def _lone(name: str, value: Any) -> Any:
    first, *others = _listed(name, value)
    if others:
        raise InvalidArguments(f"{name} takes one value, got {checks.shown(value)}")
    return first


def _scale(name: str, value: Any) -> float:
    scale = checks.real(name, value)
    if abs(scale) > _LARGEST_SCALE:
        raise InvalidArguments(f"{name} must be finite as f32, got {scale}")
    return scale


def src_scale(value: Any) -> float | None:
    return None if value is None else _scale("src_scale", _lone("src_scale", value))


def dst_scale(value: Any) -> float | None:
    if value is None:
        return None
    scale = _scale("dst_scale", _lone("dst_scale", value))
    if not np.float32(scale):
        raise InvalidArguments(f"dst_scale divides the result, so it cannot be {scale}")
    return scale


def weights_scale(value: Any) -> tuple[float, ...] | None:
    name = "weights_scale"
    return None if value is None else tuple(_scale(name, v) for v in _listed(name, value))


def src_zero_point(value: Any) -> int | None:
    name = "src_zero_point"
    return None if value is None else checks.integer(name, _lone(name, value))


def dst_zero_point(value: Any) -> int | None:
    name = "dst_zero_point"
    return None if value is None else checks.integer(name, _lone(name, value))


def weights_zero_point(value: Any) -> tuple[int, ...] | None:
    name = "weights_zero_point"
    return None if value is None else checks.integers(name, _listed(name, value))


# Those that each call of a plan may replace.
PER_CALL: dict[str, Callable[[Any], float | None]] = {
    "src_scale": src_scale,
    "src_zero_point": src_zero_point,
    "dst_scale": dst_scale,
    "dst_zero_point": dst_zero_point,
}


def check_zero_point(name: str, value: float, dtype: str) -> None:
    """It stands for real zero, so the tensor's type must be able to hold it."""
    if dtype not in FLOATS:
        limits = np.iinfo(NUMPY_DTYPES[dtype])
        if not limits.min <= value <= limits.max:
            raise InvalidArguments(
                f"{name} must lie in {dtype}'s range, {limits.min} to {limits.max}, got {value}"
            )
