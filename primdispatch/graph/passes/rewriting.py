"""The one walk that every pass makes, and what their rules ask of a node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from primdispatch.desc.post_ops import Binary, Eltwise
from primdispatch.graph.constants import scalar
from primdispatch.graph.nodes import Node, in_order, uses_of

Uses = Counter[Node]  # a node that a rule has made and not given back counts 0, and has one user
Rule = Callable[[Node, Uses], Node | None]  # gives the node's replacement, if it has one


def rewritten(outputs: Sequence[Node], stages: Sequence[Sequence[Rule]]) -> list[Node]:
    """Each stage goes from the inputs to the outputs. The first of its rules that applies wins."""
    for rules in stages:
        nodes = in_order(outputs)
        uses, replaced = uses_of(nodes, outputs), dict[Node, Node]()
        for node in (node for node in nodes if not node.is_known):
            node.inputs = {role: replaced.get(each, each) for role, each in node.inputs.items()}
            if new := next(filter(None, (rule(node, uses) for rule in rules)), None):
                replaced[node] = new
                uses[new] += uses[node]
        outputs = [replaced.get(node, node) for node in outputs]
    return list(outputs)


def function_of(node: Node) -> str | None:
    """The name of an elementwise node's only post-op."""
    if node.op != "elementwise" or len(node.post_ops) != 1 or node.is_known:
        return None
    (op,) = node.post_ops
    return op.name if isinstance(op, Eltwise) else op.op if isinstance(op, Binary) else None


def sides(node: Node, function: str) -> list[tuple[Node, Node]]:
    """The two inputs, if the node is that binary operation; both ways round if it commutes."""
    if function_of(node) != function:
        return []
    a, b = node.inputs.values()
    return [(a, b), (b, a)] if function in ("add", "mul", "min", "max") else [(a, b)]


def scaled(node: Node, number: Callable[[Node], float | None] = scalar) -> tuple[Node, float]:
    """The node as another times a number, which `number` reads from a known node."""
    for function, exponent in (("mul", 1), ("div", -1)):
        for other, factor in sides(node, function):
            if other.ndim == node.ndim and (value := number(factor)):
                base, inner = scaled(other, number)
                return base, inner * value**exponent
    return node, 1.0


def made_since(node: Node, *starts: Node) -> list[Node]:
    """The nodes on the way from `starts` to this one, which is among them."""
    found, stack = dict[Node, None](), [node]
    while stack:
        each = stack.pop()
        if each not in found and each not in starts and not each.is_known:
            found[each] = None
            stack += each.inputs.values()
    return list(found)
