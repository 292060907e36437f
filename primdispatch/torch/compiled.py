"""The `torch.compile` back end."""

from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from primdispatch.torch.explanation import Step
from primdispatch.torch.layer import checked_choices
from primdispatch.torch.rewrite import rewrite
from primdispatch.torch.threads import on_pytorchs_threads
from primdispatch.torch.weights import Watched


def backend(
    graph: GraphModule, example_inputs: list[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """For `torch.compile(model, backend="primdispatch")`. `options` are `optimize`'s keywords.

    The weights may change between calls. A backward pass runs in PyTorch.
    """
    return compiler(checked_choices(options or {}), [])(graph, example_inputs)


def compiler(choices: Mapping[str, Any], steps: list[Step]) -> Callable[..., Any]:
    """A back end that adds each graph's steps to `steps`."""

    def forward(module: GraphModule, _: list[Any]) -> Any:
        steps.extend(rewrite(module, Watched(), choices))
        return make_boxed_func(on_pytorchs_threads(module.forward))

    def backward(module: GraphModule, _: list[Any]) -> Any:
        return make_boxed_func(module.forward)

    # It gives graphs of ATen operators that change no tensor.
    result: Callable[..., Any] = aot_autograd(fw_compiler=forward, bw_compiler=backward)
    return result
