"""One `torch.export` of a model, converted, with the input sizes for which it holds."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import CodeGen, Node
from torch.utils import _pytree as pytree

from primdispatch.torch import layouts
from primdispatch.torch.nodes import is_idle_dropout, may_alias, mutates, operation, schema, traced
from primdispatch.torch.patterns import CONVOLUTIONS
from primdispatch.torch.rewrite import rewrite
from primdispatch.torch.threads import on_pytorchs_threads
from primdispatch.torch.weights import Frozen, SharedLayers

# Like the pointwise operators, these never give an argument's memory.
_ALLOCATE = {"batch_norm", "group_norm", "layer_norm", "linear", "cat", *CONVOLUTIONS}


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes any arguments as one list."""

    def __init__(self, model: Any, structure: Any) -> None:
        super().__init__()
        self.model, self._structure = model, structure

    def forward(self, leaves: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self.model(*args, **kwargs)


def export(model: Any, leaves: Sequence[Any], structure: Any) -> Any:
    """With as many sizes left open as the model allows.

    A size of 1 is not replaced by 2 to keep it open: tracing takes an open size to be at least 2,
    and records no guard, so `if len(x) == 1` or `x.squeeze()` would go the wrong way unnoticed.
    """
    auto = torch.export.Dim.AUTO
    open_sizes = [
        {axis: auto for axis in range(x.ndim) if x.shape[axis] > 1} if torch.is_tensor(x) else None
        for x in leaves
    ]
    # On copies: export marks its inputs, and makes one input of a tensor that is given twice.
    flat = _Flat(model, structure)
    try:
        program = torch.export.export(flat, (cloned(leaves),), dynamic_shapes=(open_sizes,))
    except Exception:
        # Some code needs real integers. The guards then ask for these very sizes.
        program = torch.export.export(flat, (cloned(leaves),))
    if all(map(_changes_nothing_shared, program.graph.nodes)):
        return program
    return _without_mutation(program)


def cloned(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def _without_mutation(program: Any) -> Any:
    """It traces a second time, which is slow."""
    # An idle dropout gives its argument itself, but would be traced as a copy.
    for node in filter(is_idle_dropout, program.graph.nodes):
        node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
    program.graph_module.recompile()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, about itself
        return program.run_decompositions({})


def _changes_nothing_shared(node: Node) -> bool:
    """True of the usual `out += identity` and `ReLU(inplace=True)`: nobody else has the tensor."""
    if not mutates(node):
        return not isinstance(node.target, torch._ops.HigherOrderOperator)
    written = [a.alias_info is not None and a.alias_info.is_write for a in schema(node).arguments]
    target = node.args[0]
    if written.count(True) > 1 or not written[0] or not isinstance(target, Node):
        return False
    if len(target.users) > 1 or not operation(target):
        return False
    return mutates(target) or (
        not may_alias(target)
        and (operation(target) in _ALLOCATE or torch.Tag.pointwise in target.target.tags)
    )


def _sizes(leaves: Sequence[Any]) -> list[Any]:
    return list(itertools.chain(*(leaf.shape for leaf in leaves if torch.is_tensor(leaf))))


def _guard(traced_leaves: Sequence[Any]) -> Callable[[list[int]], bool]:
    sizes = _sizes(traced_leaves)
    symbol = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbol is None:
        return sizes.__eq__
    shapes = symbol.node.shape_env
    condition = shapes.produce_guards_expression(sizes, ignore_static=False)
    return lambda actual: bool(shapes.evaluate_guards_expression(condition, actual))


class Capture:
    def __init__(
        self, program: Any, eager: Any, shared: SharedLayers, choices: Mapping[str, Any]
    ) -> None:
        """`eager` is what the model gave for the traced inputs."""
        module = program.module(check_guards=False)
        graph = module.graph
        graph.set_codegen(CodeGen())  # flat arguments and results
        self._guard = _guard([node.meta.get("val") for node in graph.find_nodes(op="placeholder")])
        self._reads_strides = any(map(layouts.reads_strides, graph.nodes))
        # Tracing only predicts strides, and the caller's `view` counts on the real ones.
        pairs = zip(
            map(traced, graph.output_node().args[0]), pytree.tree_leaves(eager), strict=True
        )
        self._mispredicted = {
            index: order
            for index, (predicted, real) in enumerate(pairs)
            if predicted is not None
            and (order := layouts.axes_by_stride(real)) != layouts.axes_by_stride(predicted)
        }
        self.steps = [
            step._replace(name=step.name.partition(".")[2])  # less `_Flat`'s "model."
            for step in rewrite(module, Frozen(module, shared), choices)
        ]
        self._run = on_pytorchs_threads(module.forward)
        self._out_structure = program.call_spec.out_spec

    def accepts(self, leaves: Sequence[Any]) -> bool:
        """Of inputs that differ from the traced ones in their sizes alone."""
        return self._guard(_sizes(leaves))

    def __call__(self, leaves: Sequence[Any]) -> Any:
        if self._reads_strides:  # it was traced on dense copies
            leaves = [
                layouts.stored_as(x, layouts.axes_by_stride(x)) if torch.is_tensor(x) else x
                for x in leaves
            ]
        results = list(self._run(*leaves))
        for index, order in self._mispredicted.items():
            results[index] = layouts.stored_as(results[index], order)
        return pytree.tree_unflatten(results, self._out_structure)
