"""Choosing each node's place. It is decided on the first sizes, and is right for any.

Images are stored channels-last, so that most transposes are views of them. A result is written
straight into the concatenation or the output that takes it, or over an input that is spent.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from primdispatch.core.strides import Shape
from primdispatch.core.view import Form, View
from primdispatch.graph import layers
from primdispatch.graph.nodes import VIEWS, Node, in_order, is_copy, uses_of
from primdispatch.graph.overwriting import overwrite_spent_inputs
from primdispatch.graph.places import (
    Buffer,
    Order,
    Output,
    Place,
    Unsuited,
    Views,
    buffer_of,
    has_own_buffer,
)
from primdispatch.graph.sizes import Values, resolved
from primdispatch.graph.views import narrow


def _channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def _copy_of(node: Node, cause: Node | None) -> Node:
    """A node that is never known, since it must be written where it is placed."""
    copy = Node(
        "elementwise", {"src": node}, node.shape, node.dtype, origins=(cause or node).origins
    )
    copy.is_known, copy.tape = False, None
    return copy


class Layout:
    """`nodes` are in the order of running, with the copies that were needed among them."""

    def __init__(
        self, outputs: Sequence[Output], hints: Values, leaf: Callable[[Node], View]
    ) -> None:
        self.places: dict[Node, Place] = {}
        self.results: list[Buffer] = []
        self._hints, self._leaf = hints, leaf
        self._views = Views(self.places, hints, self._start)
        nodes = in_order(each.node for each in outputs)
        self._uses = uses_of(nodes, (each.node for each in outputs))
        self._wishes = self._wished(nodes, outputs)
        for node in nodes:
            self._store(node)
        self._reshapes = _reshapes_by_source(nodes)
        roots = [self._deliver(index, output) for index, output in enumerate(outputs)]
        for node in reversed(nodes):
            if node.op == "concatenate" and not node.is_known:
                self._gather(node)
        self.nodes = in_order(roots)
        overwrite_spent_inputs(self.nodes, self.places, self._views)

    def _start(self, node: Buffer | Node) -> View:
        if isinstance(node, Node):
            return self._leaf(node)
        shape = resolved(node.like.shape, self._hints)
        return View(None, 0, *Form.dense(shape, node.like.dtype, node.order))

    def _wished(self, nodes: list[Node], outputs: Sequence[Output]) -> dict[Node, Order]:
        """The order that each node's first reader would like."""
        wishes = {each.node: each.order for each in outputs if each.order is not None}
        for node in reversed(nodes):
            own = wishes.get(node)
            if node.op in layers.ON_IMAGES:
                wishes[node.src] = _channels_last(node.ndim)
            elif own and node.op == "transpose":
                wishes[node.src] = tuple(node.keywords["order"][axis] for axis in own)
            elif own and node.op in ("elementwise", "concatenate", "slice") and not node.is_known:
                wishes |= {each: own for each in node.inputs.values() if each.ndim == node.ndim}
        return wishes

    def _store(self, node: Node) -> None:
        if node.is_known or node.op == "input":
            return
        if node.op not in VIEWS:
            self.places[node] = Place(Buffer(node, self._order(node)))
        try:
            self._views[node]
        except Unsuited:
            node.inputs = {"src": (copy := _copy_of(node.src, node))}
            for order in (self._wishes.get(node), tuple(range(node.ndim))):
                self.places[copy] = Place(Buffer(node, order or tuple(range(node.ndim))), (node,))
                if self._view_at(self.places[copy]):
                    break

    def _order(self, node: Node) -> Order:
        plain = tuple(range(node.ndim))
        if node.op in layers.ON_IMAGES:
            return _channels_last(node.ndim)
        if node.op in ("matmul", "host"):
            return plain
        inputs = [each for each in node.inputs.values() if each.ndim == node.ndim]
        stored = [each for each in inputs if not each.is_known and buffer_of(each, self.places)]
        if node.op == "concatenate" and not stored:
            return self._wishes.get(node, plain)
        # It follows its largest input, and where that is a tie, one of our own results.
        source = max([*stored, *inputs], key=lambda each: _spread(self._views[each]), default=None)
        source = node.src if node.op not in ("elementwise", "concatenate") else source
        if source is None or source.ndim != node.ndim:
            return plain
        view = self._views[source]
        order = _order_of(view, self._wishes.get(node, plain))
        last = range(0)
        if node.op in layers.ON_LINES or node.op == "attention":
            last = range(node.ndim - len(node.keywords.get("normalized_shape", (1,))), node.ndim)
        return (*(axis for axis in order if axis not in last), *last)

    def _view_at(self, place: Place) -> View | None:
        try:
            return self._views.at(place)
        except Unsuited:
            return None

    def _moved(self, node: Node, base: Buffer | Node, anyhow: bool = False) -> bool:
        """Have the result that `node` is a view of written at `base`, if it can be."""
        path = []
        while node.op in ("reshape", "transpose") and not node.is_known:
            path.append(node)
            node = node.src
        if not has_own_buffer(node, self.places):
            return False
        current, place = self.places[node], Place(base, tuple(path))
        view, before = self._view_at(place), self._views[node]
        if view is None:
            return False
        is_alone = all(self._uses[each] <= 1 for each in (node, *path))
        if not _walk_alike(view, before) and not (is_alone and (anyhow or node.op == "host")):
            return False
        self.places[node] = place
        if self._all_views_exist(node):
            return True
        self.places[node] = current
        self._views.found.clear()
        return False

    def _all_views_exist(self, moved: Node) -> bool:
        self._views.found.clear()
        try:
            for node in self._reshapes[moved]:
                self._views[node]
        except Unsuited:
            return False
        return True

    def _deliver(self, index: int, output: Output) -> Node:
        node, order = output
        if order is None:
            order = _order_of(self._views[node], tuple(range(node.ndim)))
        self.results.append(buffer := Buffer(node, order, index))
        # An image's last layer transposes a band at a time, which saves a pass over memory.
        if self._moved(node, buffer, anyhow=node.op in layers.ON_IMAGES or is_copy(node)):
            return node
        self.places[copy := _copy_of(node, None)] = Place(buffer)
        return copy

    def _gather(self, node: Node) -> None:
        axis, start = node.keywords["axis"], 0
        for role, part in node.inputs.items():
            target = narrow(node, axis, start, part.shape[axis])
            start += part.shape[axis]
            if not self._moved(part, target, anyhow=is_copy(part)):
                node.inputs[role] = copy = _copy_of(part, node)
                self.places[copy] = Place(target)


def _reshapes_by_source(nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each stored node, the reshapes among its views."""
    found = defaultdict(list)
    for node in (node for node in nodes if node.op == "reshape"):
        source = node
        while source.op in VIEWS and not source.is_known:
            source = source.src
        found[source].append(node)
    return found


def _spread(view: View) -> int:
    """The elements that a view really has."""
    return math.prod(size for size, step in zip(view.shape, view.strides, strict=True) if step)


def _order_of(view: View, wish: Order) -> Order:
    """As the view is stored. Axes that tell nothing keep their places in `wish`."""
    telling = [axis for axis in wish if view.shape[axis] > 1 and view.strides[axis]]
    stored = iter(sorted(telling, key=lambda axis: -abs(view.strides[axis])))
    return tuple(next(stored) if axis in telling else axis for axis in wish)


def _walk_alike(a: View, b: View) -> bool:
    """Whether two views of one shape store their axes in the same order."""
    plain: Shape = tuple(range(a.ndim))
    return _order_of(a, plain) == _order_of(b, plain)
