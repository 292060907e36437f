"""Other libraries' arrays as NumPy views, and back."""

import sys
from typing import Any

import numpy as np

from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array, type_name
from primdispatch.errors import InvalidArguments

_DLPACK_CPU = 1


def is_tensor(value: object) -> bool:
    """Whoever holds a PyTorch tensor has imported PyTorch, so we never need to."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: str, value: Any, *, detach: bool = False) -> Array:
    """A view of real numbers. `detach` allows a tensor that needs a gradient."""
    array: Array = value if type(value) is np.ndarray else _converted(name, value, detach)
    return checked_real(name, value, array)


def checked_real(name: str, value: Any, array: Array) -> Array:
    if (array.dtype.kind not in "fiub" and not type_name(array.dtype)) or array.dtype.itemsize > 8:
        got = checks.shown(value) if array.dtype.kind == "O" else array.dtype
        raise InvalidArguments(f"{name} must hold real numbers of at most 64 bits, got {got}")
    return array


def _converted(name: str, value: Any, detach: bool) -> Array:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise InvalidArguments(f"{name} is a masked array; choose a value with its filled()")
    if is_tensor(value):
        return _from_tensor(name, value, detach)
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _DLPACK_CPU:
        raise InvalidArguments(f"{name} is not in CPU memory")
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (ValueError, TypeError, BufferError) as error:
        raise InvalidArguments(f"{name} is not an array: {error}") from error


def check_gradient(name: str, tensor: Any, detach: bool) -> None:
    if tensor.requires_grad and not detach and sys.modules["torch"].is_grad_enabled():
        raise InvalidArguments(f"{name} needs a gradient, which is not recorded; detach it")


def _from_tensor(name: str, tensor: Any, detach: bool) -> Array:
    torch = sys.modules["torch"]
    check_gradient(name, tensor, detach)
    try:
        tensor = tensor.detach().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(NUMPY_DTYPES["bf16"])
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise InvalidArguments(f"{name} is not a dense CPU tensor: {error}") from error


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if type_name(array.dtype) == "bf16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_output(name: str, value: Any) -> Array:
    """A view through which the caller will see what is written."""
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        raise InvalidArguments(f"{name} must be an array or a tensor, got {checks.shown(value)}")
    array = as_array(name, value)
    if not array.flags.writeable:
        raise InvalidArguments(f"{name} is read-only")
    if not array.flags.c_contiguous:
        check_distinct(name, array)
    return array


def check_distinct(name: str, array: Array) -> None:
    if array.size and _may_overlap_itself(array):
        raise InvalidArguments(f"{name} has strides {array.strides}, so its elements share memory")


def _may_overlap_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def expect(name: str, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if array.shape != shape:
        raise InvalidArguments(f"{name} has shape {array.shape}, expected {shape}")
    if array.dtype != dtype:
        raise InvalidArguments(f"{name} has dtype {array.dtype}, expected {dtype}")


def returned(result: Array, src: Any, out: Any) -> Any:
    """The caller's `out`, or the result as the kind of array that `src` is."""
    if out is not None:
        return out
    return as_tensor(result) if is_tensor(src) else result
