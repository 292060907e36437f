"""Our layers give channels-last results. PyTorch's nodes must not notice."""

import operator

import torch
from torch.fx import Graph, Node

from primdispatch.torch.memory import order_of, stored_as
from primdispatch.torch.nodes import (
    arguments,
    is_idle_dropout,
    may_alias,
    operation,
    schema,
    traced,
)

# Like the pointwise operators, these give the same values for any strides. Not among them:
# attention's kernels assume a dense last axis, random numbers are drawn in memory order, the
# channels-last norms that take statistics cancel on a large offset, and 3-D pooling refuses
# channels-last data without a batch axis.
_VIEWS = """
    alias detach expand expand_as flatten unflatten movedim narrow permute reshape reshape_as select
    slice squeeze unsqueeze t transpose mT chunk split split_with_sizes unbind
"""
_COPIES = """
    cat concat stack contiguous copy to _to_copy type_as flip roll repeat index index_select
    select_scatter slice_scatter pad constant_pad_nd reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d pixel_shuffle pixel_unshuffle
"""
_LAYERS = """
    hardswish prelu _prelu_kernel linear addmm mm bmm matmul layer_norm native_layer_norm softmax
    _softmax sum mean amax amin _native_batch_norm_legit_no_training max_pool1d max_pool2d
    max_pool2d_with_indices avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    _adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _unsafe_index
"""
_READ_NO_VALUES = "sym_size sym_numel _assert_tensor_metadata new_zeros new_ones new_full"
_INDIFFERENT = frozenset(f"{_VIEWS} {_COPIES} {_LAYERS} {_READ_NO_VALUES}".split())
_POOLS_3D = ("max_pool3d", "max_pool3d_with_indices", "avg_pool3d")


def repair(graph: Graph, results: set[Node]) -> None:
    """`results` are channels-last now. A reader that may care gets the strides that it had."""
    affected = set(results)
    to_restore: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if operation(node) == "view_as":
            node.target = torch.ops.aten.reshape_as.default
        elif node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
        changed = [source for source in node.all_input_nodes if source in affected]
        if not _is_indifferent(node):
            for source in changed:
                to_restore.setdefault(_base(source, affected), []).append(node)
        elif changed and "val" in node.meta:  # our own layers' nodes have no traced value
            affected.add(node)
    for node, caring in to_restore.items():
        if traced(node) is not None:
            readers = {*caring, *(user for user in node.users if "val" in user.meta)}
            with graph.inserting_after(node):
                order = node.meta.get("order") or order_of(traced(node))  # measured, or predicted
                restored = graph.call_function(stored_as, (node, order))
            for reader in readers:
                reader.replace_input_with(node, restored)


def _is_indifferent(node: Node) -> bool:
    """Whether a node is known not to care about its arguments' strides."""
    if node.op == "output" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    if schema(node) is None or is_idle_dropout(node):
        return True
    name = operation(node)
    if not name or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    if name == "batch_norm":
        return not arguments(node)["training"]
    if name in _POOLS_3D:
        return bool(traced(node.args[0]).ndim == 5)
    return name in _INDIFFERENT or torch.Tag.pointwise in node.target.tags


def _base(node: Node, affected: set[Node]) -> Node:
    """The tensor that a view looks into."""
    while True:
        maker = node.args[0] if node.target is operator.getitem else node
        if not may_alias(maker) or maker.args[0] not in affected:
            return node
        node = maker.args[0]
