"""Where a node's array lies, and its view there for one set of sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from primdispatch.core.strides import reshaped
from primdispatch.core.view import View
from primdispatch.graph.nodes import VIEWS, Node
from primdispatch.graph.sizes import Values, resolved
from primdispatch.graph.views import inverse

Order = tuple[int, ...]  # of axes as they are stored, the outermost first


class Output(NamedTuple):
    node: Node
    order: Order | None = None  # None: whichever costs no copy


@attrs.frozen(eq=False)
class Buffer:
    """Dense memory with a node's shape: in the arena, or an output of its own."""

    like: Node
    order: Order
    output: int | None = None


class Place(NamedTuple):
    """An array lies where `base` does, once the views of `path` are undone, the last first."""

    base: Buffer | Node
    path: tuple[Node, ...] = ()


class Unsuited(Exception):
    """A reshape has no view of its source."""


class Views:
    """The view of each node. `start` gives that of a buffer or a leaf.

    With `values` they are for those sizes. Without, they hold `Size`s, and guard what they need.
    """

    def __init__(
        self,
        places: dict[Node, Place],
        values: Values | None,
        start: Callable[[Buffer | Node], View],
    ) -> None:
        self._places, self._values, self._start = places, values, start
        self.found: dict[Buffer | Node, View] = {}

    def __getitem__(self, node: Buffer | Node) -> View:
        view = self.found.get(node)
        if view is None:
            view = self.found[node] = self._new(node)
        return view

    def _new(self, node: Buffer | Node) -> View:
        if isinstance(node, Buffer) or node.is_known or node.op == "input":
            return self._start(node)
        if node.op in VIEWS:
            return self.through(node, self[node.src])
        return self.at(self._places[node])

    def at(self, place: Place) -> View:
        view = self[place.base]
        for step in place.path:
            if step.op == "transpose":
                view = view.transpose(*inverse(step.keywords["order"]))
            else:
                view = self._reshaped(view, step.src)
        return view

    def through(self, node: Node, source: View) -> View:
        if node.op == "transpose":
            return source.transpose(*node.keywords["order"])
        if node.op == "reshape":
            return self._reshaped(source, node)
        shape, strides = self._resolved(node.shape), list(source.strides)
        if node.op == "broadcast":
            kept = (0 if n == 1 else step for n, step in zip(source.shape, strides, strict=True))
            return source.strided(shape, tuple(kept))
        axis, start = node.keywords["axis"], self._resolved(node.keywords["start"])
        offset = start * strides[axis] if shape[axis] else 0
        strides[axis] *= node.keywords["step"]
        return source.strided(shape, tuple(strides), offset)

    def _reshaped(self, view: View, like: Node) -> View:
        shape = self._resolved(like.shape)
        if (strides := reshaped(view.shape, view.strides, shape, view.itemsize)) is None:
            raise Unsuited
        return view.strided(shape, strides)

    def _resolved(self, value: Any) -> Any:
        return value if self._values is None else resolved(value, self._values)


def buffer_of(node: Buffer | Node, places: dict[Node, Place]) -> Buffer | None:
    """The memory that a node lies in, unless that is an input's or a constant's."""
    while isinstance(node, Node):
        if node.is_known or node.op == "input":
            return None
        node = node.src if node.op in VIEWS else places[node].base
    return node


def has_own_buffer(node: Node, places: dict[Node, Place]) -> bool:
    """Whether the node still lies in the arena's buffer that was made for it."""
    base = places[node].base if node in places else None
    return isinstance(base, Buffer) and base.output is None
