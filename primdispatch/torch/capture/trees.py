"""Arguments, results and state, as the flat lists that a graph takes and gives."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from primdispatch import InvalidArguments
from primdispatch.torch.capture.reach import SCALARS
from primdispatch.torch.capture.state import State, Uncapturable
from primdispatch.torch.memory import dense, order_of

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Size(list[Any]):
    """A `torch.Size` that stays one: PyTorch's trees would give a tuple back."""


pytree.register_pytree_node(_Size, lambda s: (list(s), None), lambda sizes, _: torch.Size(sizes))


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure of nested containers."""
    leaves, structure = pytree.tree_flatten(tree, _is_size)
    if any(map(_is_size, leaves)):
        return flatten(pytree.tree_map_only(torch.Size, _Size, tree, _is_size))
    return leaves, structure


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def cloned(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree, _is_size)


def is_plain(leaf: Any) -> bool:
    """Whether a graph can take it, or hold for this one value."""
    return isinstance(leaf, (torch.Tensor, *SCALARS, enum.Enum))


def is_graph_input(tree: Any) -> bool:
    return all(map(is_plain, flatten(tree)[0]))


class Outline(NamedTuple):
    """Nested containers without their variable leaves."""

    structure: Any
    fixed: dict[int, Any]  # the other leaves, by position

    @classmethod
    def split(cls, tree: Any, is_variable: Callable[[Any], bool]) -> tuple["Outline", list[Any]]:
        leaves, structure = flatten(tree)
        fixed = {at: leaf for at, leaf in enumerate(leaves) if not is_variable(leaf)}
        return cls(structure, fixed), [leaf for at, leaf in enumerate(leaves) if at not in fixed]

    def filled(self, variables: Sequence[Any]) -> Any:
        leaves = list(variables)
        for at, value in self.fixed.items():
            leaves.insert(at, value)
        return pytree.tree_unflatten(leaves, self.structure)


class Inputs:
    """A call's inputs to a graph: the arguments' tensors, then the state's tensors and integers."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: State) -> None:
        self.arguments, tensors = Outline.split((args, kwargs), torch.is_tensor)
        self.state, variables = Outline.split(state.read(), _is_tensor_or_counter)
        self.first_of_state = len(tensors)
        self.given = tensors + variables
        for leaf in self.arguments.fixed.values():
            if not is_plain(leaf):
                raise InvalidArguments(
                    "inputs must be tensors, numbers, strings or None, alone or in tuples, lists "
                    f"and dicts; got {type(leaf).__name__}"
                )
        # Graphs are traced on dense tensors, and may count on that.
        self.dense = list(map(_dense, self.given))

    @property
    def kind(self) -> Hashable:
        """All that a trace may depend on, but for `numbers`."""
        outlines = ((each.structure, repr(each.fixed)) for each in (self.arguments, self.state))
        forms = (torch.is_tensor(x) and (x.dtype, x.device, order_of(x)) for x in self.dense)
        return _autocast(), *outlines, *forms


def flat_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """A quick form of `Inputs`, for calls with no containers: a key or None, and the tensors."""
    key, tensors = [_autocast(), *kwargs], []
    for value in (*args, *kwargs.values()):
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            key.append((value.shape, value.stride(), value.dtype, value.device))
            tensors.append(value)
        elif type(value) in SCALARS:
            key.append((repr(value),))
        else:
            return None, []
    return tuple(key), tensors


def _autocast() -> Any:
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def numbers(values: Sequence[Any]) -> tuple[Any, ...]:
    """The tensors' sizes, and the integers."""
    return tuple(
        n for value in values for n in (value.shape if torch.is_tensor(value) else [value])
    )


def _is_tensor_or_counter(leaf: Any) -> bool:
    return torch.is_tensor(leaf) or type(leaf) is int


def _dense(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    if value.layout != torch.strided or value.is_nested:
        raise Uncapturable("it takes a sparse or nested tensor")
    return dense(value)
