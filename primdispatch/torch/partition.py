"""Deciding what runs where, and cutting a graph into the fewest networks.

PyTorch and a network take turns: PyTorch has the even ones. A view has no turn. Each side that
reads it makes it anew, so PyTorch's views are real ones, of a tensor with the strides of eager.
"""

import operator
from collections import defaultdict

from torch.fx import Graph, Node

from primdispatch.torch.devices import device_of, objection_to_place
from primdispatch.torch.known import Known
from primdispatch.torch.memory import Order, order_of
from primdispatch.torch.nodes import (
    is_pointwise,
    is_repeatable,
    is_view,
    operation,
    writes_to_shared,
)
from primdispatch.torch.operators import refusal
from primdispatch.torch.worth import (
    objection_to_network,
    objection_to_node,
    objection_to_strict_product,
)

# Like the pointwise operators, these give the same values for any strides, and as quickly.
_INDIFFERENT = {"upsample_bicubic2d", "where", "masked_fill", "index_select"}


class Partition:
    def __init__(self, graph: Graph, known: Known, has_own_fpmath: bool) -> None:
        self._graph, self._known, self._has_own_fpmath = graph, known, has_own_fpmath
        self.device = device_of(self._calls())
        self.reasons: dict[Node, str] = {}  # of the nodes that PyTorch runs
        self.views: set[Node] = set()
        self.turns: dict[int, list[Node]] = {}  # in the order of running
        self._sort_out()
        self._take_turns()
        while self._give_back():
            self._take_turns()
        self._tolerant = self._tolerating_any_strides()

    def order_for(self, node: Node) -> Order | None:
        """How a network must store this result: as eager would, unless no reader can tell."""
        if self._tolerant.issuperset(node.users):
            return None
        return node.meta.get("order") or order_of(node.meta["val"])  # measured, or predicted

    def _calls(self) -> list[Node]:
        calls = (node for node in self._graph.nodes if node.op.startswith("call_"))
        return [node for node in calls if not self._known.has(node)]

    def _is_ours(self, node: Node) -> bool:
        """Whether a network computes it, or else what it is a view of."""
        while node in self.views:
            node = node.args[0]
        return node.op.startswith("call_") and not (node in self.reasons or self._known.has(node))

    def _sort_out(self) -> None:
        is_written = False
        for node in self._calls():
            is_written |= writes_to_shared(node)
            if is_written:
                reason: str | None = "it writes to an input"
            elif node.target is operator.getitem:
                source = node.args[0]
                reason = "it is known" if self._known.has(source) else self.reasons.get(source)
            else:
                reason = self._objection_to(node)
            if reason:
                self.reasons[node] = reason
            elif is_view(node):
                self.views.add(node)

    def _objection_to(self, node: Node) -> str | None:
        return (
            objection_to_place(node, self.device)
            or refusal(node)
            or objection_to_node(node, self._is_ours)
            or (None if self._has_own_fpmath else objection_to_strict_product(node))
        )

    def _take_turns(self) -> None:
        """PyTorch's nodes run as early as they can. Ours then move late, to where they are read."""
        calls, turn = self._calls(), defaultdict[Node, int](int)
        effects = last = 0
        for node in calls:
            earliest = max((turn[each] for each in node.all_input_nodes), default=0)
            if node in self.views:
                turn[node] = earliest
            elif node not in self.reasons:
                turn[node] = earliest + 1 if earliest % 2 == 0 else earliest
            elif is_repeatable(node) and not writes_to_shared(node):
                turn[node] = earliest + earliest % 2
            else:
                earliest = last if writes_to_shared(node) else max(earliest, effects)
                turn[node] = effects = earliest + earliest % 2
            last = max(last, turn[node])
        turn[self._graph.output_node()] = last
        for node in (node for node in reversed(calls) if node not in self.reasons):
            latest = min((turn[user] for user in node.users), default=last)
            turn[node] = latest if node in self.views or latest % 2 else max(latest - 1, 1)
        self.turns = {index: [] for index in range(last + 1)}
        for node in (node for node in calls if node not in self.views):
            if node.target is operator.getitem:
                turn[node] = turn[node.args[0]]
            self.turns[turn[node]].append(node)

    def _give_back(self) -> bool:
        """Leave to PyTorch the networks that would be slower. Whether there were any."""
        count = len(self.reasons)
        for index, nodes in self.turns.items():
            if index % 2 and nodes and (reason := objection_to_network(nodes, self.device)):
                self.reasons |= dict.fromkeys(nodes, reason)
        return len(self.reasons) > count

    def _tolerating_any_strides(self) -> set[Node]:
        """The nodes whose inputs' strides show nowhere."""
        found: set[Node] = set()
        for node in reversed(self._calls()):
            passes_them_on = node in self.views or (node in self.reasons and _is_indifferent(node))
            if found.issuperset(node.users) if passes_them_on else node not in self.reasons:
                found.add(node)
        return found


def _is_indifferent(node: Node) -> bool:
    is_listed = is_pointwise(node) or operation(node) in _INDIFFERENT
    return is_listed and is_repeatable(node) and not writes_to_shared(node)
