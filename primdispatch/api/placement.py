"""Arguments that may be on a GPU. There they become `DeviceArray`s, which pass for NumPy's."""

from typing import Any, cast

import numpy as np

from primdispatch.api import inputs
from primdispatch.api.describe import Options
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.gpu import libraries
from primdispatch.gpu.arrays import DeviceArray, is_readable, on_host

ANYWHERE = object()  # as an engine: the array itself will decide


def as_source(name: str, value: Any, engine: Any, *, detach: bool = False) -> Array:
    if type(value) is np.ndarray:
        return inputs.checked_real(name, value, value)
    array = _as_array(name, value, engine, detach)
    if type(array) is not np.ndarray and not is_readable(array.dtype) and array.dtype != "f8":
        raise InvalidArguments(f"{name} has dtype {array.dtype}, which no GPU kernel reads")
    return array


def as_operand(name: str, value: Any, engine: Any) -> Array:
    """One of a type that no kernel reads, such as f64, goes by way of the host."""
    if type(value) is np.ndarray:
        return inputs.checked_real(name, value, value)
    array = _as_array(name, value, engine, detach=True)
    return array if type(array) is np.ndarray or is_readable(array.dtype) else on_host(array)


def _as_array(name: str, value: Any, engine: Any, detach: bool) -> Array:
    if not libraries.is_on_cuda(value):
        return inputs.as_array(name, value, detach=detach)
    if inputs.is_tensor(value):
        inputs.check_gradient(name, value, detach)
    array = libraries.imported(name, value)
    place = array.queue.device.name
    if engine is not ANYWHERE and engine != place:
        chosen = Attr(engine=engine).engine or "cpu"
        if place not in (chosen, f"{chosen}:0"):
            raise _misplaced(name, place, chosen)
    return inputs.checked_real(name, value, cast(Array, array))


def _misplaced(name: str, place: str, engine: str) -> InvalidArguments:
    return InvalidArguments(f"{name} is on {place}, but the engine is {engine}: move one of them")


def as_output(name: str, value: Any, engine: Any) -> Array:
    if type(value) is np.ndarray or not libraries.is_on_cuda(value):
        return inputs.as_output(name, value)
    array = as_source(name, value, engine)
    if cast(DeviceArray, array).buffer.owner is not value:
        raise InvalidArguments(f"{name} must be a CuPy array or a tensor, to be written to")
    inputs.check_distinct(name, array)
    return array


def following(name: str, src: Any, options: Options) -> Options:
    """With the engine where `src` is, unless it names another."""
    if not isinstance(src, DeviceArray):
        return options
    place, chosen = src.queue.device.name, Attr(engine=options.attr.get("engine")).engine
    if chosen and chosen not in ("cuda", place):
        raise _misplaced(name, place, chosen)
    return options._replace(attr={**options.attr, "engine": place})


def returned(result: Any, src: Any, out: Any) -> Any:
    if out is None and isinstance(result, DeviceArray):
        return result.buffer.owner
    return inputs.returned(result, src, out)
