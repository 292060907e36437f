"""A private copy of a model, which shares nothing with it."""

import copy
import types
from typing import Any

import torch

from primdispatch import InvalidArguments
from primdispatch.torch.capture.reach import Place, reach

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
    if torch.nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor, memo)
    data = copy.deepcopy(tensor.detach(), memo)
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(data, tensor.requires_grad)
    return copy.deepcopy(tensor, memo) if isinstance(tensor, torch.nn.Parameter) else data


class _Rebinder:
    """Makes functions anew whose closures or defaults hold parts of the model."""

    def __init__(self, places: dict[int, Place], memo: dict[int, Any]) -> None:
        self._made = {key: memo[key] for key in memo.keys() & places.keys() if places[key].owned}

    def counterpart(self, value: Any) -> Any:
        """What stands for `value` in the copy: itself, if it has nothing of the model."""
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            owner = self.counterpart(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if isinstance(value, types.FunctionType):
            self._made[id(value)] = value  # a recursive function holds itself
            self._made[id(value)] = self._function(value)
            return self._made[id(value)]
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        keywords = function.__kwdefaults__ or {}
        new_cells = tuple(map(self._cell, cells))
        new_defaults = tuple(map(self.counterpart, defaults))
        new_keywords = {name: self.counterpart(value) for name, value in keywords.items()}
        before = *cells, *defaults, *keywords.values()
        after = *new_cells, *new_defaults, *new_keywords.values()
        if list(map(id, before)) == list(map(id, after)):
            return function
        made = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, new_defaults, new_cells
        )
        made.__kwdefaults__ = new_keywords
        vars(made).update(vars(function))
        return made

    def _cell(self, cell: types.CellType) -> types.CellType:
        if cell == types.CellType():
            return cell
        value = self.counterpart(cell.cell_contents)
        return cell if value is cell.cell_contents else types.CellType(value)
