"""A private copy of a model, which shares nothing with it."""

import copy
import functools
import operator
import types
from typing import Any

import torch

from primdispatch import InvalidArguments
from primdispatch.torch.capture.reach import Place, held_by, reach

# An exported module holds these. They cannot be copied, and no call changes them.
_NOTES_OF_A_TRACE = (torch.fx.Node, torch._subclasses.FakeTensor)


def copied(model: Any) -> Any:
    """Like `deepcopy`, but the copy's hooks and lambdas refer to the copy, not to the model."""
    places = reach(model=model)
    memo = {key: p.value for key, p in places.items() if isinstance(p.value, _NOTES_OF_A_TRACE)}
    # Inference tensors count no writes, and cannot be written outside that mode.
    with torch.inference_mode(False), torch.no_grad():
        owned = (p.value for key, p in places.items() if p.owned and key not in memo)
        tensors = list(filter(torch.is_tensor, owned))
        for tensor in tensors:
            memo[id(tensor)] = _copied_tensor(tensor, memo)
        for tensor in tensors:
            vars(memo[id(tensor)]).update(copy.deepcopy(vars(tensor), memo))
        try:
            own = copy.deepcopy(model, memo)
        except TypeError as error:
            raise InvalidArguments(f"the model cannot be copied: {error}") from error
    rebinder = _Rebinder(places, memo)
    for place in reach(model=own).values():
        if place.owned and isinstance(place.value, dict | list):
            for key, value in place.held.items():
                if (rebound := rebinder.counterpart(value)) is not value:
                    place.value[key] = rebound
    return own


def _copied_tensor(tensor: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` refuses a tensor that autograd made, and parts a parameter from its views."""
    data = copy.deepcopy(tensor.detach(), memo)
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(data, tensor.requires_grad)
    return copy.deepcopy(tensor, memo) if isinstance(tensor, torch.nn.Parameter) else data


class _Rebinder:
    """Makes code anew that holds parts of the model, in closures, defaults or bound arguments."""

    def __init__(self, places: dict[int, Place], memo: dict[int, Any]) -> None:
        owned = memo.keys() & {key for key, place in places.items() if place.owned}
        # Holding each original keeps its id unique.
        self._made = {key: (places[key].value, memo[key]) for key in owned}

    def counterpart(self, value: Any) -> Any:
        """What stands for `value` in the copy: itself, if it holds nothing of the model."""
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # a recursive function holds itself
            parts = _parts(value)
            new = list(map(self.counterpart, parts))
            if any(map(operator.is_not, parts, new)):
                self._made[id(value)] = value, _rebuilt(value, new)
        return self._made[id(value)][1]


def _parts(value: Any) -> tuple[Any, ...]:
    match value:
        case types.FunctionType():
            keywords = tuple((value.__kwdefaults__ or {}).items())
            return value.__defaults__, value.__closure__, keywords
        case types.CellType():
            return tuple(held_by(value).values())
        case types.MethodType():
            return value.__func__, value.__self__
        case types.BuiltinMethodType():
            return (value.__self__,)
        case functools.partial():
            return value.func, value.args, tuple(value.keywords.items())
    return value if type(value) is tuple else ()


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    """Like `value`, with these in place of its `_parts`."""
    made: Any
    match value:
        case types.FunctionType():
            defaults, closure, keywords = parts
            made = types.FunctionType(value.__code__, value.__globals__, None, defaults, closure)
            made.__kwdefaults__ = dict(keywords)
        case functools.partial():
            function, args, keywords = parts
            made = functools.partial(function, *args, **dict(keywords))
        case types.BuiltinMethodType():
            return getattr(parts[0], value.__name__)
        case tuple():
            return tuple(parts)
        case _:
            return type(value)(*parts)
    vars(made).update(vars(value))
    return made
