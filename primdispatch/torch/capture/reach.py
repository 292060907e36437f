"""The objects that a model's code can reach: those that the model owns, and those outside it."""

import contextlib
import dis
import functools
import inspect
import logging
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import attrs
import torch

SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)

# Their insides change for reasons of their own, and are no model's state.
_CLOSED = (types.ModuleType, logging.Logger, logging.Handler)
_CLOSED_PACKAGES = ("torch._", "torch.fx.", "torch.export.", "torch.utils._")
_CODE = (types.FunctionType, type)
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@attrs.define(eq=False)
class Place:
    """An object, with what it held when it was found, and the first way that led to it."""

    value: Any
    parent: "Place | None"
    key: Any
    owned: bool
    held: dict[Any, Any]
    references: int = 1

    @property
    def name(self) -> str:
        return str(self.key) if self.parent is None else self.parent.name_of(self.key)

    @property
    def root(self) -> str:
        return str(self.key) if self.parent is None else self.parent.root

    @property
    def holds_attributes(self) -> bool:
        return isinstance(self.key, str) and self.key in ("__dict__", "_buffers", "_parameters")

    def name_of(self, key: Any) -> str:
        """How Python code would spell what this object holds under `key`."""
        if key in ("__dict__", "_buffers", "_parameters", "_modules", "cell_contents"):
            return self.name
        is_container = isinstance(self.value, dict | list | tuple | deque)
        if is_container and not self.holds_attributes and self.key != "_modules":
            return f"{self.name}[{key!r}]"
        return f"{self.name}.{key}"


def reach(**roots: Any) -> dict[int, Place]:
    """Every object but the scalars, by id. The roots own what can be reached without code."""
    places: dict[int, Place] = {}
    inside: deque[tuple[Place | None, Any, Any]] = deque((None, *root) for root in roots.items())
    outside: deque[tuple[Place | None, Any, Any]] = deque()
    while inside or outside:
        owned = bool(inside)
        parent, key, value = (inside or outside).popleft()
        if isinstance(value, SCALARS):
            continue
        if id(value) in places:
            places[id(value)].references += 1
            continue
        place = Place(value, parent, key, owned and not isinstance(value, _CODE), held_by(value))
        places[id(value)] = place
        (inside if place.owned else outside).extend(
            (place, *item) for item in place.held.items() if not _is_library(value, item[1])
        )
        if not isinstance(value, _CODE):
            outside.extend((place, *method) for method in _methods_called(value))
    return places


def held_by(value: Any) -> dict[Any, Any]:
    """The objects to which `value` refers directly."""
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, type):
        return {name: each for name, each in vars(value).items() if _is_data(name, each)}
    if isinstance(value, types.FunctionType):
        return _held_by_function(value)
    held = {}
    for name in _fields(cast(type, type(value))):
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            held[name] = object.__getattribute__(value, name)
    return held


@functools.lru_cache(1024)
def _fields(kind: type) -> list[str]:
    if issubclass(kind, _CLOSED):
        return []
    if kind.__module__.startswith(_CLOSED_PACKAGES) and not issubclass(kind, torch.nn.Module):
        return []
    if kind is types.CellType:
        return ["cell_contents"]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return ["__self__", "__func__"]
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return ["__dict__", *(name for name, member in members if inspect.ismemberdescriptor(member))]


def _is_data(name: str, value: Any) -> bool:
    return not name.startswith("__") and not hasattr(type(value), "__get__")


def _held_by_function(function: types.FunctionType) -> dict[Any, Any]:
    code, known = function.__code__, function.__globals__
    held = {name: known[name] for name in _globals_in(code) if name in known}
    for name, module in list(held.items()):
        if isinstance(module, types.ModuleType) and not _is_installed(module.__name__):
            named = vars(module).keys() & names_in(code)
            held |= {f"{name}.{key}": vars(module)[key] for key in sorted(named)}
    return {
        **held,
        **dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
        "__dict__": function.__dict__,
    }


@functools.lru_cache(1024)
def _globals_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    return own + [name for each in inner for name in _globals_in(each)]


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that code names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _is_library(holder: Any, value: Any) -> bool:
    """Whether `value` is code of an installed package, which would lead on to all of it."""
    both_code = isinstance(holder, types.FunctionType) and isinstance(value, _CODE)
    return both_code and holder.__module__ != value.__module__ and _is_installed(value.__module__)


def _is_installed(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name != "__main__" and (file is None or file.startswith(_INSTALLED))


def _methods_called(value: Any) -> Iterator[tuple[str, Any]]:
    """The methods that a call of `value` may run, and their classes, apart from PyTorch's own."""
    if not callable(value):
        return
    classes = [kind for kind in type(value).__mro__ if not kind.__module__.startswith("torch.")]
    names = ["forward", "__call__"]
    for name in names:
        for kind in classes:
            method = vars(kind).get(name)
            if isinstance(method, types.FunctionType):
                yield from ((name, method), ("__class__", kind))
                names += set(names_in(inspect.unwrap(method).__code__)).difference(names)
