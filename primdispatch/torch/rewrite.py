"""Replacing a graph's convolutions. Between two of our layers, data stays a NumPy array."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from primdispatch import Binary, Sum
from primdispatch.desc.post_ops import PostOp
from primdispatch.torch import layouts, patterns
from primdispatch.torch.explanation import Step
from primdispatch.torch.layer import Recipe, to_array, to_tensor
from primdispatch.torch.nodes import (
    CONVOLUTIONS,
    module_name,
    operation,
    same_shape,
    schema,
    traced,
)
from primdispatch.torch.patterns import Match
from primdispatch.torch.weights import Weights


def rewrite(module: GraphModule, weights: Weights, choices: Mapping[str, Any]) -> list[Step]:
    """Changes `module`, and tells what now runs where.

    A fused layer runs where its last node did, so no node may change a tensor that another reads.
    """
    graph = module.graph
    graph.eliminate_dead_code()
    steps: dict[Node, Step] = {}
    matches: list[Match] = []
    taken: set[Node] = set()
    # Last first: of two convolutions that meet in a sum, the later one takes it.
    for conv in [node for node in reversed(graph.nodes) if operation(node) in CONVOLUTIONS]:
        if reason := patterns.refusal(conv, weights.is_weight):
            steps[conv] = Step(module_name(conv), (operation(conv),), reason)
        else:
            matches.append(patterns.match(conv, weights.is_weight, taken))
            taken.update(matches[-1].nodes)

    arrays = _Arrays(graph, matches)
    for found in arrays.in_order:
        result = found.nodes[-1]
        name, done = module_name(found.conv), tuple(filter(None, map(operation, found.nodes)))
        post_ops, operands = arrays.with_sum_in_place(found)
        recipe = Recipe(found.geometry, found.epsilon, post_ops, tuple(choices.items()))
        layer, leading = weights.convert(found, recipe)
        with graph.inserting_before(result):
            inputs = [arrays.of(node, found) for node in (found.src, *operands)]
            call = graph.call_function(layer.run, (*leading, *inputs))
        steps[call] = Step(name, done, layer)
        arrays.give(found, call)

    graph.eliminate_dead_code()
    layouts.repair(graph, {found.nodes[-1] for found in matches})
    module.recompile()
    return [step for node in graph.nodes if (step := steps.get(node) or _left(node))]


class _Arrays:
    """The nodes that hold tensors' channels-last arrays."""

    def __init__(self, graph: Graph, matches: list[Match]) -> None:
        self._graph = graph
        self._made: dict[tuple[Node, int, int], Node] = {}
        self._place = {node: index for index, node in enumerate(graph.nodes)}
        self._match_of = {node: found for found in matches for node in found.nodes}
        self._readers = {found.nodes[-1]: list(found.nodes[-1].users) for found in matches}
        self.in_order = sorted(matches, key=self._runs_at)

    def of(self, tensor: Node, reader: Match) -> Node:
        key = tensor, traced(reader.conv).ndim, reader.channel_axis
        if key not in self._made:
            self._made[key] = self._graph.call_function(to_array, key)
        return self._made[key]

    def give(self, found: Match, array: Node) -> None:
        """The match's last node now makes a tensor of `array`, and its other nodes go."""
        *inner, result = found.nodes
        self._made[result, traced(result).ndim, found.channel_axis] = array
        result.target, result.args, result.kwargs = to_tensor, (array, found.channel_axis), {}
        for node in reversed(inner):
            self._graph.erase_node(node)

    def with_sum_in_place(self, found: Match) -> tuple[tuple[PostOp, ...], list[Node]]:
        """The post-ops and operands. A residual that nobody needs later becomes the result."""
        post_ops: list[PostOp] = list(found.post_ops)
        operands = list(found.operands)
        binaries = [(at, op) for at, op in enumerate(post_ops) if isinstance(op, Binary)]
        for index, (at, op) in enumerate(binaries):
            if op.op == "add" and self._is_spent(operands[index], found):
                post_ops[at] = Sum(op.scale)
                operands.append(operands.pop(index))
                break
        return tuple(post_ops), operands

    def _is_spent(self, operand: Node, found: Match) -> bool:
        """PyTorch's nodes may keep views, so only our own layers may have seen it."""
        readers = [self._match_of.get(user) for user in self._readers.get(operand, [None])]
        return (
            all(
                reader
                and self._runs_at(reader) <= self._runs_at(found)
                and reader.channel_axis == self._match_of[operand].channel_axis
                for reader in readers
            )
            and [found.src, *found.weights, *found.operands].count(operand) == 1
            and same_shape(traced(operand), traced(found.conv))
        )

    def _runs_at(self, found: Match) -> int:
        return self._place[found.nodes[-1]]


def _left(node: Node) -> Step | None:
    """The step of a node that PyTorch computes."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return Step(module_name(node), (node.target.name(),), "a subgraph is not converted")
    if schema(node) and isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
        name = operation(node) or node.target.name()
        return Step(module_name(node), (name,), "not a convolution, nor fused into one")
    return None
