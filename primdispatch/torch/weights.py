"""Where a graph's layers get their weights: once and for all, or anew on each call."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from primdispatch import Plan
from primdispatch.torch.layer import Layer, Recipe
from primdispatch.torch.memory import bits
from primdispatch.torch.nodes import schema
from primdispatch.torch.patterns import Match


class Converted(Protocol):
    """What stands in the graph for a convolution."""

    @property
    def latest(self) -> Plan | None: ...

    def run(self, *arguments: Any) -> Any: ...


class Weights(Protocol):
    def is_weight(self, node: Node) -> bool: ...

    def convert(self, found: Match, recipe: Recipe) -> tuple[Converted, tuple[Any, ...]]:
        """With the arguments that come before the source."""


class FrozenLayer(Layer):
    def __init__(self, recipe: Recipe, weights: Sequence[Any]) -> None:
        super().__init__(recipe)
        self._weights = weights

    def run(self, *arrays: Any) -> Any:
        return super().run(self._weights, *arrays)


SharedLayers = weakref.WeakValueDictionary[Any, FrozenLayer]


class Frozen:
    """A private copy of a model. Its graphs share their layers, and so the packed weights.

    Weights that the model itself changes are among the inputs in `state`, and are watched.
    """

    def __init__(self, module: GraphModule, state: Iterable[Node], shared: SharedLayers) -> None:
        self._module, self._shared = module, shared
        self._constants = _computed_from(module.graph, ())
        self._weights = _computed_from(module.graph, state)

    def is_weight(self, node: Node) -> bool:
        return node in self._weights

    def convert(self, found: Match, recipe: Recipe) -> tuple[Converted, tuple[Any, ...]]:
        if not self._constants.issuperset(filter(None, found.weights)):
            return Watched().convert(found, recipe)
        weights = torch.fx.map_arg(tuple(found.weights), self._evaluate)
        key = found.conv.name, recipe, *map(id, weights)
        return self._shared.setdefault(key, FrozenLayer(recipe, weights)), ()

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._evaluate)
        return node.target(*args, **kwargs)


def _computed_from(graph: Graph, inputs: Iterable[Node]) -> set[Node]:
    """The nodes that depend on nothing but the model's tensors and these inputs."""
    found = set(inputs)
    for node in graph.nodes:
        repeatable = node.target is operator.getitem or (
            schema(node) is not None and torch.Tag.nondeterministic_seeded not in node.target.tags
        )
        if node.op == "get_attr" or (repeatable and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


class _Packed(NamedTuple):
    outline: list[Any]  # each tensor's shape, strides and type
    bits: list[Any]  # a copy of the kernel's, and of all the vectors'
    layer: Layer


class WatchedLayer:
    """Packs again when the weights change. One graph may serve many modules, each with its own."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._by_kernel = WeakIdKeyDictionary()
        self._last: _Packed | None = None  # for a kernel that is computed, and so always new

    @property
    def latest(self) -> Plan | None:
        return self._last.layer.latest if self._last else None

    def run(self, *arguments: Any) -> Any:
        weights, *arrays = arguments
        kernel, *vectors = tensors = [tensor for tensor in weights if tensor is not None]
        outline = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        # A write through `.data` or NumPy leaves a tensor's version as it was, so read the values.
        now = [bits(kernel), bits(torch.cat(vectors))] if vectors else [bits(kernel)]
        packed = self._by_kernel.get(kernel, self._last)
        if not (packed and packed.outline == outline and all(map(torch.equal, packed.bits, now))):
            packed = _Packed(outline, [each.clone() for each in now], Layer(self._recipe))
        self._by_kernel[kernel] = self._last = packed
        return packed.layer.run(weights, *arrays)


class Watched:
    """The weights are inputs of the graph, like any other."""

    def is_weight(self, node: Node) -> bool:
        return True

    def convert(self, found: Match, recipe: Recipe) -> tuple[Converted, tuple[Any, ...]]:
        return WatchedLayer(recipe), (tuple(found.weights),)
