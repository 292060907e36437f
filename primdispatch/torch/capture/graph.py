"""One converted graph of a model, with the inputs for which it holds."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import CodeGen, GraphModule, Interpreter, Node

from primdispatch.torch.capture.seeds import Seeds, seeds_kept
from primdispatch.torch.capture.snapshot import storage_of
from primdispatch.torch.capture.state import Uncapturable
from primdispatch.torch.capture.trace import Traced
from primdispatch.torch.capture.trees import Inputs, Outline, cloned, numbers
from primdispatch.torch.capture.trial import Outcome
from primdispatch.torch.memory import Order, order_of, stored_as

Run = Callable[..., Sequence[Any]]
Converter = Callable[[GraphModule], Run]  # the graph's attributes never change

_ONE_TENSOR, _ = Outline.split((torch.empty(0), []), torch.is_tensor)  # and no state


class Graph:
    """It is checked, then converted, and then it can be called."""

    _run: Run

    def __init__(self, function: Traced, program: Any, inputs: Inputs) -> None:
        self.kind = inputs.kind
        self._outline, self._passed_on = function.outline, function.passed_on
        self._reassigned = function.reassigned
        self._gives_one_tensor = self._outline == _ONE_TENSOR
        self._module = program.module(check_guards=False)
        self._module.graph.set_codegen(CodeGen())  # flat arguments and results
        self._module.recompile()
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self.accepts = _guard(numbers([node.meta["val"] for node in placeholders]))
        self._reordered: dict[int, Order] = {}

        signature = program.graph_signature
        if signature.buffers_to_mutate or signature.parameters_to_mutate:
            raise Uncapturable("it writes to its weights only when it is traced")
        names = set(signature.user_inputs_to_mutate.values())
        self._written = [at for at, node in enumerate(placeholders) if node.name in names]
        read = [node for node in self._module.graph.find_nodes(op="get_attr") if node.users]
        constants = (operator.attrgetter(node.target)(self._module) for node in read)
        self._constant_memory = set(map(storage_of, constants))

    def check(self, inputs: Inputs, seeds: Seeds, eager: Outcome) -> None:
        """Raises `Uncapturable` unless the graph repeats the trial of these inputs."""
        if not self.accepts(numbers(inputs.dense)):
            raise Uncapturable("its traced graph refuses the inputs that it was traced on")
        self._check_apart(inputs.given, inputs.dense)
        copies = cloned(inputs.dense)
        with seeds_kept():
            seeds.restore()
            results = _NotingResults(self._module).run(*copies)
        outcome = Outcome(*self._filled(list(results), copies), copies[: inputs.first_of_state])
        if not outcome.agrees_with(eager):
            raise Uncapturable("its traced graph gives another result than its code")
        # A graph may lack a `contiguous` of the code's, and the caller's `view` counts on that.
        fixed = self._outline.fixed
        orders = [order for at, order in enumerate(eager.orders) if at not in fixed]
        count = self._outline.structure.num_leaves - len(fixed)
        self._reordered = {
            at: order
            for at, order in enumerate(orders[:count])
            if order and order != order_of(results[at])
        }

    def convert(self, converter: Converter) -> None:
        self._run = converter(self._module)

    def __call__(self, given: list[Any], dense: list[Any]) -> tuple[Any, list[Any]]:
        """The model's result and its new state, for those two lists of `Inputs`."""
        if self._written or self._reassigned:
            self._check_apart(given, dense)
        return self._filled(list(self._run(*dense)), given)

    def _filled(self, results: list[Any], given: list[Any]) -> tuple[Any, list[Any]]:
        for at in reversed(self._reassigned):
            given[at].data = results.pop()
        for at, order in self._reordered.items():
            results[at] = stored_as(results[at], order)
        for at, source in self._passed_on.items():
            results[at] = given[source]
        if self._gives_one_tensor:  # the usual case, without the cost of PyTorch's trees
            return results[0], []
        result, state = self._outline.filled(results)
        return result, state

    def _check_apart(self, given: list[Any], dense: list[Any]) -> None:
        """A graph writes to its inputs last, so a second view of one would miss the write."""
        memory = list(map(storage_of, given))
        for at in (*self._written, *self._reassigned):
            shared = memory.count(memory[at]) > 1 or memory[at] in self._constant_memory
            if memory[at] and (shared or given[at] is not dense[at]):
                raise Uncapturable("it writes to a tensor that shares its memory with another")


class _NotingResults(Interpreter):  # type: ignore[misc]
    """Tracing only predicts strides and autocast's types, so each node gets its real ones."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if torch.is_tensor(result) and result.layout == torch.strided:
            node.meta["order"] = order_of(result)
            traced = node.meta.get("val", result)
            if node.op == "call_function" and traced.dtype != result.dtype:
                node.meta["val"] = traced.to(result.dtype)
        return result


def _guard(traced_numbers: tuple[Any, ...]) -> Callable[[tuple[int, ...]], bool]:
    symbol = next((each for each in traced_numbers if isinstance(each, torch.SymInt)), None)
    if symbol is None:
        return traced_numbers.__eq__
    shapes = symbol.node.shape_env
    source = shapes.produce_guards_expression(traced_numbers, ignore_static=False)
    condition = compile(source or "True", "<guards>", "eval")
    return lambda actual: bool(shapes.evaluate_guards_expression(condition, actual))
