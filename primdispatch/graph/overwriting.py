"""Writing a result over an input that nothing needs afterwards, which spares the cache."""

from __future__ import annotations

from primdispatch.core.strides import stored_order
from primdispatch.desc.post_ops import Binary, Sum
from primdispatch.graph import layers
from primdispatch.graph.nodes import VIEWS, Node
from primdispatch.graph.places import Place, Views, buffer_of, has_own_buffer
from primdispatch.graph.views import same_shape

_IN_PLACE = layers.ON_LINES | {"elementwise", "group_norm"}  # these may write over their source


def overwrite_spent_inputs(nodes: list[Node], places: dict[Node, Place], views: Views) -> None:
    running = [node for node in nodes if not node.is_known]
    last_reader = {
        buffer_of(each, places): node for node in running for each in node.inputs.values()
    }
    for node in running:
        if node.op not in layers.FUNCTIONS or not has_own_buffer(node, places) or places[node].path:
            continue
        buffers = [buffer_of(each, places) for each in node.inputs.values()]
        for (role, source), buffer in zip(node.inputs.items(), buffers, strict=True):
            is_spent = buffer and buffer.output is None and last_reader[buffer] is node
            if not (is_spent and buffers.count(buffer) == 1 and _lies_alike(source, node, views)):
                continue
            if node.op in _IN_PLACE if role == "src" else _as_sum(node, role):
                last_reader[buffer] = last_reader[buffer_of(node, places)]
                places[node] = Place(source)
                break


def _lies_alike(source: Node, node: Node, views: Views) -> bool:
    stored = source
    while stored.op in ("reshape", "transpose"):
        stored = stored.src
    if stored.op in VIEWS or source.dtype != node.dtype or not same_shape(source.shape, node.shape):
        return False
    return views[source].is_dense(stored_order(views[node].strides))


def _as_sum(node: Node, role: str) -> bool:
    """If that input is an operand that is added, make it what the destination holds."""
    operands = [name for name in node.inputs if name.startswith("operand")]
    binaries = [(at, op) for at, op in enumerate(node.post_ops) if isinstance(op, Binary)]
    at, op = binaries[operands.index(role)] if role in operands else (0, None)
    if op is None or op.op != "add":
        return False
    node.post_ops = (*node.post_ops[:at], Sum(op.scale, op.zero_point), *node.post_ops[at + 1 :])
    others = (node.inputs[name] for name in operands if name != role)
    inputs = {name: each for name, each in node.inputs.items() if name not in operands}
    inputs |= {f"operand{index}": each for index, each in enumerate(others)}
    node.inputs = inputs | {"dst": node.inputs[role]}
    return True
