"""The `torch.compile` back end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from primdispatch import InvalidArguments
from primdispatch.torch.explanation import Step
from primdispatch.torch.layer import checked_choices
from primdispatch.torch.nodes import keeping_unused_draws
from primdispatch.torch.rewrite import rewrite
from primdispatch.torch.threads import on_pytorchs_threads
from primdispatch.torch.weights import Watched

Backend = Callable[[GraphModule, list[Any]], Any]


def backend(
    graph: GraphModule,
    example_inputs: list[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Any:
    """For `torch.compile(model, backend="primdispatch")`. `options` are `optimize`'s keywords.

    The weights may change between calls. A backward pass runs in PyTorch. Each `mode` of
    PyTorch's own back end is accepted, and gives the same code.
    """
    if mode not in (modes := torch._inductor.list_mode_options()):
        raise InvalidArguments(f"mode must be one of {', '.join(modes)}; got {mode!r}")
    return compiler(checked_choices(options or {}), lambda steps: None)(graph, example_inputs)


def compiler(choices: Mapping[str, Any], on_run: Callable[[list[Step]], None]) -> Backend:
    """A back end that tells `on_run` the steps of each graph that runs."""

    def forward(module: GraphModule, _: list[Any]) -> Any:
        steps = rewrite(module, Watched(), choices)
        converted = on_pytorchs_threads(module.forward)

        def run(*inputs: Any) -> Any:
            on_run(steps)
            return converted(*inputs)

        return make_boxed_func(run)

    def backward(module: GraphModule, _: list[Any]) -> Any:
        return make_boxed_func(module.forward)

    def functional(graph: GraphModule, example_inputs: list[Any]) -> Any:
        """`forward` gets graphs of ATen operators that change no tensor."""
        with keeping_unused_draws():
            return aot_autograd(fw_compiler=forward, bw_compiler=backward)(graph, example_inputs)

    def compile_graph(graph: GraphModule, example_inputs: list[Any]) -> Any:
        if any(map(_assigns_data, graph.graph.nodes)):
            return _between_assignments(graph, functional)
        return functional(graph, example_inputs)

    return compile_graph


def _assigns_data(node: Node) -> bool:
    """Whether a node is one of the two that Dynamo writes for `tensor.data = value`."""
    name = getattr(node.target, "__name__", "")
    return node.target is torch.Tensor.set_ or name == "_lower_version_count_by_1"


def _between_assignments(graph: GraphModule, compile_part: Backend) -> Any:
    """AOTAutograd cannot trace an assignment to `.data`, so it gets the parts between them."""
    part_of: dict[Node, int] = {}
    part, assigning = 0, False
    for node in graph.graph.nodes:
        if node.target is torch._C._autograd._get_data_attr:  # Dynamo cannot read its own spelling
            node.target, node.args = getattr, (*node.args, "data")
        if _assigns_data(node) != assigning:
            part, assigning = part + 1, not assigning
        part_of[node] = part
    parts = split_module(graph, graph, part_of.__getitem__, keep_original_order=True)
    for node in parts.graph.find_nodes(op="call_module"):
        module = parts.get_submodule(node.target)
        if not any(map(_assigns_data, module.graph.nodes)):
            module.compile(backend=compile_part)
    return parts.forward
