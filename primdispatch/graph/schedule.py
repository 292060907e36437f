"""A graph that is ready to run, and its program for each set of sizes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from primdispatch.backends.cpu.kernels.strided import as_bits
from primdispatch.core.program import Engine, Program
from primdispatch.core.view import Form, View
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array
from primdispatch.errors import InvalidArguments
from primdispatch.graph import off_gpu
from primdispatch.graph.constants import evaluate, key_of
from primdispatch.graph.explanation import Row, row_of
from primdispatch.graph.layouts import Layout
from primdispatch.graph.nodes import Node, is_copy
from primdispatch.graph.placement import Placement, Spot
from primdispatch.graph.places import Output
from primdispatch.graph.primitives import Bound, Layer, Store
from primdispatch.graph.sizes import Tape, Values, resolved, tape_of
from primdispatch.graph.templates import Template


class Lowered(NamedTuple):
    """The program takes the inputs, and then arrays of the forms of `results`."""

    program: Program
    results: list[Form]
    rows: list[Callable[[], Row]]
    ends: list[int]  # each row's steps end before this one
    known_bytes: int  # of the arrays that were computed for these sizes


class _Step(NamedTuple):
    node: Node
    layer: Layer | None  # None for a step on the host
    spots: dict[str, Spot]  # of its result, as "dst", and of the inputs that are not known
    known: dict[str, Node]  # the inputs that sizes decide, and the constants of a step on the host
    has_open_keywords: bool
    is_alone: bool = False  # no other step has its layer


class Schedule:
    """`inputs` have the forms of the arrays that each call brings, in terms of the tape."""

    def __init__(
        self,
        inputs: dict[Node, Form],
        outputs: Sequence[Output],
        tape: Tape,
        attr: Attr,
        store: Store,
    ) -> None:
        def leaf(node: Node) -> View:
            shape, dtype, strides = inputs.get(node) or Form.dense(node.shape, node.dtype)
            return View(None, 0, resolved(shape, tape.hints), dtype, resolved(strides, tape.hints))

        layout = Layout(outputs, tape.hints, leaf)
        nodes = [n for n in layout.nodes if n in layout.places and n.op != "concatenate"]
        self._placement, self._store = Placement(layout, nodes, inputs, tape), store
        self._arguments = len(inputs) + len(outputs)
        self._constants: dict[Node, Any] = {}
        self._is_on_cpu = attr.engine_kind == "cpu"
        steps = [self._step(node) for node in nodes]

        forms, layers = self._placement.forms(tape.hints), dict[Hashable, Layer]()
        for index, step in enumerate(steps):
            if step.node.op != "host":
                node, own = step.node, (forms[spot.form] for spot in step.spots.values())
                others = [(resolved(n.shape, tape.hints), n.dtype) for n in node.inputs.values()]
                key = (
                    Layer.kind_of(node),
                    *own,
                    *others,
                    *resolved(node.keywords, tape.hints).items(),
                )
                layers[key] = layers.get(key) or Layer(node, attr, store)
                steps[index] = step._replace(layer=layers[key])
        counts = Counter(step.layer for step in steps)
        self._steps = [step._replace(is_alone=counts[step.layer] == 1) for step in steps]

    def _step(self, node: Node) -> _Step:
        inputs = {role: each for role, each in node.inputs.items() if role != "dst"} | {"dst": node}
        spots = {role: self._placement.spot(n) for role, n in inputs.items() if not n.is_known}
        takes_any = node.op == "host" or (is_copy(node) and self._is_on_cpu)
        known = {role: n for role, n in inputs.items() if n.is_known and (n.tape or takes_any)}
        return _Step(node, None, spots, known, tape_of(node.keywords) is not None)

    def lower(self, values: Values, engine: Engine, progress: Callable[[float], None]) -> Lowered:
        program, forms = Program(engine), self._placement.forms(values)
        buffers, total = self._placement.buffers(values)
        program.arguments, most = self._arguments, total
        computed: dict[Node, Array] = {}
        alike: dict[Hashable, tuple[Bound | None, Template]] = {}
        rows, ends = [], []
        for index, step in enumerate(self._steps):
            node, views = step.node, {}
            for role, (form, buffer, offset) in step.spots.items():
                slot, start = buffers[buffer]
                views[role] = View(slot, start + values[offset], *forms[form])
            if 0 in views["dst"].shape:
                continue
            progress(index / len(self._steps))
            program.arena_bytes = total  # what a primitive allocates is free again after it
            keywords = resolved(node.keywords, values) if step.has_open_keywords else node.keywords
            try:
                for role, each in step.known.items():
                    views[role] = self._known(node, each, values, computed, engine)
                rows.append(_add(step, views, keywords, program, alike))
            except (InvalidArguments, IndexError) as error:
                raise _named(node, error) from None
            ends.append(len(program.steps))
            most = max(most, program.arena_bytes)
        program.arena_bytes = most
        known_bytes = sum(array.nbytes for array in computed.values() if array.base is None)
        results = [forms[index] for index in self._placement.results]
        return Lowered(program, results, rows, ends, known_bytes)

    def _known(
        self, reader: Node, node: Node, values: Values, computed: dict[Node, Array], engine: Engine
    ) -> Any:
        """Its view, or for a step on the host the array itself, which never goes to a device."""
        if node.is_constant and node not in self._constants:
            self._constants[node] = self._store.get(key_of(node), lambda: evaluate(node))
        array = evaluate(node, values, computed) if node.tape else self._constants[node]
        return array if reader.op == "host" else View.of(engine.keep(array))


def _add(
    step: _Step,
    views: dict[str, Any],
    keywords: dict[str, Any],
    program: Program,
    alike: dict[Hashable, tuple[Bound | None, Template]],
) -> Callable[[], Row]:
    """Add one node's steps. `alike` has what earlier nodes have worked out."""
    node, layer, shape = step.node, step.layer, views["dst"].shape
    is_on_cpu = program.engine.place == "cpu"
    if layer is None:
        call = (_call if is_on_cpu else off_gpu.call_function, keywords["function"])
        arrays = map(views.__getitem__, ("dst", *node.inputs))
        program.steps.append((_on_host, node, *call, keywords["arguments"], *arrays))
        reason = keywords["reason"] if is_on_cpu else f"on the CPU: {keywords['reason']}"
        return functools.partial(row_of, node, shape, reason)

    def bind() -> Bound:
        assert layer
        forms = {
            role: Form.of(views[role]) if role in views else Form.dense(each.shape, each.dtype)
            for role, each in node.inputs.items()
        }
        return layer.bind(forms | {"dst": Form.of(views["dst"])}, keywords)

    alignment = program.engine.alignment
    own = [(view.shape, view.strides, view.offset % alignment) for view in views.values()]
    key = (layer, *own, *(keywords.values() if step.has_open_keywords else ()))
    bound, template = alike.get(key) or (None if is_copy(node) and is_on_cpu else bind(), None)
    given, fixed = views, layer.constants(node, bound) if bound else {}
    if bound and bound.off_gpu:
        kept = {role: view for role, view in bound.quantisation.items() if role not in views}
        views["dst"] = views.pop("dst")  # it goes last
        program.steps.append(off_gpu.primitive_step(bound.binding, views, kept | fixed))
        return functools.partial(row_of, node, shape, bound.off_gpu)
    if bound:
        given = bound.quantisation | views | fixed
        # Constants keep the strides that they came with.
        if template and template.strides != [view.strides for view in given.values()]:
            template = None

    def add(arrays: Mapping[str, View]) -> None:
        if bound:
            bound.binding.lower(arrays, program)
        else:  # a copy needs no choice, unless its row is asked for
            program.copy(arrays["dst"], arrays["src"].broadcast_to(shape))

    if step.is_alone:
        add(given)
    else:
        template = template or Template(add, given, program)
        alike[key] = (bound, template)
        program.steps += template.steps(given)
    if bound:
        return functools.partial(row_of, node, shape, bound.choice)
    return functools.partial(_row_of_copy, node, layer, views)


def _row_of_copy(node: Node, layer: Layer, views: dict[str, View]) -> Row:
    """The engine copies the bits, whatever the type."""
    dst = views["dst"]
    sides = {"src": views["src"].broadcast_to(dst.shape), "dst": dst}
    forms = {role: Form.of(as_bits(view)) for role, view in sides.items()}
    return row_of(node, dst.shape, layer.bind(forms, {}).choice)


def _call(
    function: Callable[..., Any], arguments: tuple[Any, ...], dst: Array, *arrays: Array
) -> None:
    dst[...] = function(*arrays, *arguments)


def _on_host(node: Node, call: Callable[..., None], *arguments: Any) -> None:
    try:
        call(*arguments)
    except (ValueError, IndexError) as error:  # such as an index beyond its axis
        raise _named(node, error) from None


def _named(node: Node, error: Exception) -> InvalidArguments:
    names = dict.fromkeys(f"{each.operation} {each.name}".strip() for each in node.origins)
    kind = type(error) if isinstance(error, InvalidArguments) else InvalidArguments
    return kind(f"{', '.join(names) or node.op}: {error}")
