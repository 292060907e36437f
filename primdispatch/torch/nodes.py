"""Reading the nodes of an ATen graph."""

from typing import Any

import torch
import torch._inductor.config
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

CONVOLUTIONS = {
    "convolution",
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"),
}


def keeping_unused_draws() -> Any:
    """A context in which tracing drops no random draw: that would shift all the later ones."""
    return torch._inductor.config.patch(fallback_random=True)


def schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def operation(node: Node) -> str:
    """ATen's name for it, such as "relu" for `relu_` too. Empty if it is not ATen's."""
    namespace, _, name = getattr(schema(node), "name", "").partition("::")
    return name.removesuffix("_") if namespace == "aten" else ""


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults."""
    defaults = {argument.name: argument.default_value for argument in schema(node).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def traced(node: Any) -> Any:
    """The tensor that a node gave while tracing: a type, symbolic sizes and strides. Else None."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def is_literal(value: Any) -> bool:
    """Whether it is known without running the graph."""
    if isinstance(value, tuple | list):
        return all(map(is_literal, value))
    return not isinstance(value, Node | complex)


def same_shape(first: Any, second: Any) -> bool:
    """Of two traced tensors, one broadcast from the other. The guards keep this as traced."""

    def same(a: Any, b: Any) -> bool:
        hints = [size if isinstance(size, int) else size.node.hint for size in (a, b)]
        return hints[0] == hints[1] if None not in hints else statically_known_true(a == b)

    return first.ndim == second.ndim and all(map(same, first.shape, second.shape))


def is_idle_dropout(node: Node) -> bool:
    return operation(node) in ("dropout", "feature_dropout") and not arguments(node)["train"]


def mutates(node: Node) -> bool:
    return schema(node) is not None and schema(node).is_mutable


def may_alias(node: Node) -> bool:
    """Whether it may give its first argument's memory."""
    return schema(node) is not None and any(result.alias_info for result in schema(node).returns)


def module_name(node: Node) -> str:
    """Of the innermost module that made the node; empty for the model itself."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    return str(path)
