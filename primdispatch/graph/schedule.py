"""A graph that is ready to run, and its program for each set of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from primdispatch.core.program import ARENA, Engine, Program
from primdispatch.core.view import Form, View
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph import layers, off_gpu
from primdispatch.graph.constants import evaluate, key_of
from primdispatch.graph.explanation import Row, row_of
from primdispatch.graph.layouts import Layout
from primdispatch.graph.memory import Arena
from primdispatch.graph.nodes import Node
from primdispatch.graph.places import Buffer, Output, Views, buffer_of
from primdispatch.graph.primitives import Bound, Layer, Store
from primdispatch.graph.sizes import Values, resolved


class Lowered(NamedTuple):
    """The program takes the inputs, and then arrays of the forms of `results`."""

    program: Program
    results: list[Form]
    rows: list[Callable[[], Row]]
    ends: list[int]  # each row's steps end before this one


class Schedule:
    """`inputs` are the nodes of the arrays that each call brings."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Output],
        forms: Sequence[Form],
        hints: Values,
        attr: Attr,
        store: Store,
    ) -> None:
        self._inputs, self._store = {node: index for index, node in enumerate(inputs)}, store

        def leaf(node: Node) -> View:
            if node in self._inputs:
                return View(None, 0, *forms[self._inputs[node]])
            return View(None, 0, *Form.dense(resolved(node.shape, hints), node.dtype))

        layout = Layout(outputs, hints, leaf)
        self._places, self._results = layout.places, layout.results
        self._steps = [n for n in layout.nodes if n in layout.places and n.op != "concatenate"]
        self._layers = {n: Layer(n, attr, store) for n in self._steps if n.op in layers.FUNCTIONS}
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for index, node in enumerate(self._steps):
            for each in (node, *node.inputs.values()):
                if (buffer := buffer_of(each, self._places)) and buffer.output is None:
                    lifetimes[buffer] = (lifetimes.get(buffer, (index,))[0], index)
        self._buffers, self._arena = list(lifetimes), Arena(list(lifetimes.values()))

    def lower(
        self,
        forms: Sequence[Form],
        values: Values,
        engine: Engine,
        progress: Callable[[float], None],
    ) -> Lowered:
        """It raises `Unsuited` if these sizes or strides need other places."""
        program, known = Program(engine), dict[Node, Array]()

        def form_of(buffer: Buffer) -> Form:
            return Form.dense(resolved(buffer.like.shape, values), buffer.like.dtype, buffer.order)

        def start(node: Buffer | Node) -> View:
            if isinstance(node, Buffer):  # an empty concatenation has no step
                return View(ARENA, 0, *form_of(node))
            if node.is_constant:
                key = (key_of(node), engine.place)
                return View.of(self._store.get(key, lambda: engine.keep(evaluate(node))))
            return View.of(engine.keep(evaluate(node, values, known)))

        views, results = Views(self._places, values, start), list(map(form_of, self._results))
        slots: list[Buffer | Node] = [*self._inputs, *self._results]
        for slot, form in zip(slots, [*forms, *results], strict=True):
            views.found[slot] = program.argument(form)
        stored = list(map(form_of, self._buffers))
        offsets, total = self._arena.offsets(
            [math.prod(f.shape) * f.dtype.itemsize for f in stored]
        )
        for buffer, form, offset in zip(self._buffers, stored, offsets, strict=True):
            views.found[buffer] = View(ARENA, offset, *form)

        lowered, bound, most = Lowered(program, results, [], []), dict[Hashable, Bound](), total
        for index, node in enumerate(self._steps):
            progress(index / len(self._steps))
            if not views[node].size:
                continue
            program.arena_bytes = total  # what a primitive allocates is free again after it
            try:
                lowered.rows.append(self._add(node, views, values, program, bound))
            except InvalidArguments as error:
                names = ", ".join(dict.fromkeys(each.name for each in node.origins if each.name))
                raise type(error)(f"{names or node.op}: {error}") from None
            lowered.ends.append(len(program.steps))
            most = max(most, program.arena_bytes)
        program.arena_bytes = most
        return lowered

    def _add(
        self,
        node: Node,
        views: Views,
        values: Values,
        program: Program,
        known: dict[Hashable, Bound],
    ) -> Callable[[], Row]:
        dst, keywords = views[node], resolved(node.keywords, values)
        if node.op == "host" and program.engine.place != "cpu":
            program.steps.append(off_gpu.function_step(node, keywords, views, values))
            return lambda: row_of(node, dst.shape, f"on the CPU: {keywords['reason']}")
        if node.op == "host":
            call = (keywords["function"], keywords["arguments"], dst)
            program.steps.append((_on_host, *call, *map(views.__getitem__, node.inputs.values())))
            return lambda: row_of(node, dst.shape, keywords["reason"])
        layer, given, forms = self._layers[node], {}, {}
        for role, each in node.inputs.items():
            if each.is_constant:
                forms[role] = Form.dense(each.shape, each.dtype)
            elif role != "dst":
                given[role] = views[each]
                forms[role] = Form.of(given[role])
        key = layer.key(forms, keywords, Form.of(dst))
        if (bound := known.get(key)) is None:
            bound = known[key] = layer.bind(forms, keywords, Form.of(dst))
        given["dst"], kept = dst, layer.constants(bound.binding) | bound.quantisation
        if bound.off_gpu:
            program.steps.append(off_gpu.primitive_step(bound.binding, given, kept))
        else:
            bound.binding.lower(given | kept, program)
        return lambda: row_of(node, dst.shape, bound.off_gpu or bound.choice)


def _on_host(
    function: Callable[..., Any], arguments: tuple[Any, ...], dst: Array, *arrays: Array
) -> None:
    np.copyto(dst, function(*arrays, *arguments), casting="unsafe")
