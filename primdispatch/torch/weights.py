"""Where a graph's layers get their weights: once and for all, or anew on each call."""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from primdispatch import Plan
from primdispatch.torch.layer import Layer, Recipe
from primdispatch.torch.nodes import mutates, schema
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
    """A private copy of a model. Its graphs share their layers, and so the packed weights."""

    def __init__(self, module: GraphModule, shared: SharedLayers) -> None:
        self._module, self._shared = module, shared
        self._constants: set[Node] = set()
        for node in module.graph.nodes:
            if self._is_constant(node):
                self._constants.add(node)

    def is_weight(self, node: Node) -> bool:
        return node in self._constants

    def convert(self, found: Match, recipe: Recipe) -> tuple[Converted, tuple[Any, ...]]:
        weights = torch.fx.map_arg(tuple(found.weights), self._evaluate)
        key = found.conv.name, recipe, *map(id, weights)
        return self._shared.setdefault(key, FrozenLayer(recipe, weights)), ()

    def _is_constant(self, node: Node) -> bool:
        if node.op == "get_attr":
            return not any(mutates(user) and user.args[0] is node for user in node.users)
        repeatable = node.target is operator.getitem or (
            schema(node) is not None and torch.Tag.nondeterministic_seeded not in node.target.tags
        )
        return repeatable and self._constants.issuperset(node.all_input_nodes)

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._evaluate)
        return node.target(*args, **kwargs)


class _Packed(NamedTuple):
    outline: tuple[Any, ...]  # the kernel's shape, and each tensor's version
    fingerprint: Any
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
        tensors = [tensor for tensor in weights if tensor is not None]
        outline = tensors[0].shape, *[0 if t.is_inference() else t._version for t in tensors]
        fingerprint = _fingerprint(*tensors)
        packed = self._by_kernel.get(tensors[0], self._last)
        if not (packed and packed.outline == outline and packed.fingerprint.equal(fingerprint)):
            packed = _Packed(outline, fingerprint, Layer(self._recipe))
        self._by_kernel[tensors[0]] = self._last = packed
        return packed.layer.run(weights, *arrays)


class Watched:
    """The weights are inputs of the graph, like any other."""

    def is_weight(self, node: Node) -> bool:
        return True

    def convert(self, found: Match, recipe: Recipe) -> tuple[Converted, tuple[Any, ...]]:
        return WatchedLayer(recipe), (tuple(found.weights),)


def _fingerprint(kernel: Any, *vectors: Any) -> Any:
    """A write through `.data` or NumPy leaves a tensor's version as it was, so read the values."""
    rows = (kernel.movedim(1, -1) if kernel.stride(1) == 1 else kernel).flatten(1)
    rows = rows if rows.itemsize >= 4 else rows.float()
    return torch.cat([rows.mv(_probe(rows.shape[1], rows.dtype)), *vectors])


@functools.lru_cache(64)
def _probe(length: int, dtype: Any) -> Any:
    """Distinct values from 1 to 2: every weight counts, and so does its place."""
    return torch.rand(length, dtype=dtype, generator=torch.Generator().manual_seed(0)) + 1
