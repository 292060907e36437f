"""`plan`: a function of arrays as one fused program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from primdispatch.api import arrays as foreign
from primdispatch.api.tracing import Constants, Traced
from primdispatch.backends.gpu import libraries
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph.explanation import Explanation
from primdispatch.graph.network import Network, network_attr
from primdispatch.graph.nodes import Node
from primdispatch.graph.places import Output


def plan(function: Callable[..., Any], *examples: Any, **attr: Any) -> NetworkPlan:
    """Trace `function` on arrays like `examples`, fuse what it does, and compile that.

    `**attr` are the fields of `Attr` that choose an implementation, such as `threads`.

    >>> from primdispatch import conv
    >>> weights = np.ones((1, 1, 2), "float32")
    >>> net = plan(lambda x: np.maximum(conv(x, weights) - 4, 0), np.ones((1, 1, 9), "float32"))
    >>> net(np.array([[[1, 2, 3, 4]]], "float32")).tolist()
    [[[0.0, 1.0, 3.0]]]
    """
    if not callable(function):
        raise InvalidArguments(f"function must be callable, got {checks.shown(function)}")
    for index, example in enumerate(examples):
        if libraries.is_on_cuda(example):
            name = f"argument {index}"
            device = libraries.imported(name, example)
            attr["engine"] = foreign.engine_of(name, device, attr.get("engine"))
    return NetworkPlan(function, examples, network_attr(attr))


class NetworkPlan:
    """It is called like the function, on arrays of any sizes. Many threads may call it at once."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...], attr: Attr) -> None:
        self._function, self._constants, self._count = function, Constants(), len(examples)
        self._container: type | None = None  # of the function's results, if it has several
        self._network, self._engine = Network(self._build, attr), attr.engine_kind
        arrays = self._arrays(examples)
        self._network.prepare(*arrays)
        self._rows = self._network.explain(*arrays)

    def __call__(self, *arrays: Any) -> Any:
        results = self._network(*self._arrays(arrays))
        if results and type(results[0]) is np.ndarray:
            results = [foreign.returned(each, arrays[0]) for each in results]
        return self._container(results) if self._container else results[0]

    def explain(self, *arrays: Any) -> Explanation:
        """What runs where, for these arrays or else for the examples."""
        return Explanation.of(
            self._network.explain(*self._arrays(arrays)) if arrays else self._rows
        )

    def profile(self, *arrays: Any) -> Explanation:
        """`explain`, with the times that were measured on these arrays."""
        return Explanation.of(self._network.profile(*self._arrays(arrays)))

    def _arrays(self, values: tuple[Any, ...]) -> list[Array]:
        if len(values) != self._count or not values:
            raise InvalidArguments(f"expected {self._count or 'some'} arrays, got {len(values)}")
        return [self._array(f"argument {index}", each) for index, each in enumerate(values)]

    def _array(self, name: str, value: Any) -> Any:
        if self._engine == "cuda" and libraries.is_on_cuda(value):
            if foreign.is_tensor(value):
                foreign.check_gradient(name, value, detach=False)
            return value
        array = foreign.as_array(name, value)
        return np.require(array, array.dtype.newbyteorder("="), "A")

    def _build(self, *nodes: Node) -> list[Output]:
        returned = self._function(*(Traced(node, self._constants) for node in nodes))
        self._container = type(returned) if type(returned) in (tuple, list) else None
        results = returned if self._container else [returned]
        if not all(isinstance(each, Traced) for each in results):
            raise InvalidArguments(
                "the function must return an array that it computed, or a tuple or list of them; "
                f"got {checks.shown(returned)}"
            )
        return [Output(each.node, tuple(range(each.ndim))) for each in results]
