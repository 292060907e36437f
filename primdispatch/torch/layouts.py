"""Keeping a graph right when its tensors are no longer stored as they were while tracing."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from primdispatch.torch.nodes import may_alias, operation, schema, traced

_READ_STRIDES = ("as_strided", "as_strided_copy", "as_strided_scatter", "view_as_complex")


def reads_strides(node: Node) -> bool:
    """Other libraries' operators and subgraphs might."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    if node.target is torch.ops.aten.view.dtype:
        return True
    return schema(node) is not None and operation(node) in ("", "sym_stride", *_READ_STRIDES)


def axes_by_stride(tensor: Any) -> tuple[int, ...]:
    """Outermost first. An axis of one element stays behind the axis before it."""
    strides = [s if isinstance(s, int) else s.node.hint or 0 for s in tensor.stride()]
    sizes = [s if isinstance(s, int) else s.node.hint for s in tensor.shape]
    order = sorted((a for a in range(tensor.ndim) if sizes[a] != 1), key=lambda a: -strides[a])
    return tuple(order.pop(0) if sizes[axis] != 1 else axis for axis in range(tensor.ndim))


def stored_as(tensor: Any, order: tuple[int, ...]) -> Any:
    """Dense, with its axes in this order in memory. It copies only if it must."""
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def repair(graph: Graph, results: set[Node]) -> None:
    """`results` are channels-last now. Views adapt; outputs and raw strides get the old layout."""
    affected = set(results)
    to_restore: dict[Node, None] = {}
    for node in graph.nodes:
        if "val" in node.meta and not affected.isdisjoint(node.all_input_nodes):
            affected.add(node)
        if node.op == "output" or reads_strides(node):
            to_restore |= dict.fromkeys(map(_base, node.all_input_nodes))
        elif operation(node) in ("view", "_unsafe_view"):
            node.target = torch.ops.aten.reshape.default
        elif operation(node) == "view_as":
            node.target = torch.ops.aten.reshape_as.default
    for node in to_restore:
        if node in affected and traced(node) is not None and traced(node).ndim > 1:
            # Our own layers, whose nodes have no traced value, go on reading the original.
            readers = [user for user in node.users if "val" in user.meta or user.op == "output"]
            with graph.inserting_after(node):
                restored = graph.call_function(stored_as, (node, axes_by_stride(traced(node))))
            for reader in {*readers, *filter(reads_strides, node.users)}:
                reader.replace_input_with(node, restored)


def _base(node: Node) -> Node:
    """The tensor that a view looks into."""
    while True:
        maker = node.args[0] if node.target is operator.getitem else node
        if not may_alias(maker):
            return node
        node = maker.args[0]
