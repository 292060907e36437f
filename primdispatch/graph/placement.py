"""Each step's arrays in terms of the tape, so that new sizes only have to look them up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from primdispatch.core.program import ARENA, FIRST_ARGUMENT
from primdispatch.core.view import Dtype, Form, View
from primdispatch.graph.layouts import Layout
from primdispatch.graph.memory import Arena
from primdispatch.graph.nodes import Node
from primdispatch.graph.places import Buffer, Views, buffer_of
from primdispatch.graph.sizes import Tape, Values


class Spot(NamedTuple):
    """Where an array lies."""

    form: int  # counts the forms
    buffer: int  # counts the arguments, then the arena's buffers
    offset: int  # a slot of the tape


class Placement:
    """`inputs` have the forms of the arrays that each call brings, which hold sizes."""

    def __init__(
        self, layout: Layout, steps: Sequence[Node], inputs: dict[Node, Form], tape: Tape
    ) -> None:
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for index, node in enumerate(steps):
            for each in (node, *node.inputs.values()):
                if (buffer := buffer_of(each, layout.places)) and buffer.output is None:
                    lifetimes[buffer] = (lifetimes.get(buffer, (index,))[0], index)
        self._tape, self._arena = tape, Arena(list(lifetimes.values()))
        self._forms: dict[tuple[tuple[int, ...], Dtype, tuple[int, ...]], int] = {}
        self._views = Views(layout.places, None, _start)
        self._arguments = len(inputs) + len(layout.results)
        buffers = inputs | {each: _dense(each) for each in (*layout.results, *lifetimes)}
        for index, (holder, form) in enumerate(buffers.items()):
            self._views.found[holder] = View(index, 0, *form)
        self._bytes = [tape.slot(self._views[each].nbytes) for each in lifetimes]
        self.results = [self.spot(each).form for each in layout.results]

    def spot(self, node: Buffer | Node) -> Spot:
        view, slot = self._views[node], self._tape.slot
        key = (tuple(map(slot, view.shape)), view.dtype, tuple(map(slot, view.strides)))
        return Spot(self._forms.setdefault(key, len(self._forms)), view.buffer, slot(view.offset))

    def forms(self, values: Values) -> list[Form]:
        value = values.__getitem__
        return [
            Form(tuple(map(value, shape)), dtype, tuple(map(value, strides)))
            for shape, dtype, strides in self._forms
        ]

    def buffers(self, values: Values) -> tuple[list[tuple[int, int]], int]:
        """The slot and the offset of each buffer, and the bytes of the arena."""
        offsets, total = self._arena.offsets([values[slot] for slot in self._bytes])
        arguments = [(FIRST_ARGUMENT + index, 0) for index in range(self._arguments)]
        return [*arguments, *[(ARENA, offset) for offset in offsets]], total


def _dense(buffer: Buffer) -> Form:
    return Form.dense(buffer.like.shape, buffer.like.dtype, buffer.order)


def _start(buffer: Any) -> View:
    """An empty concatenation has no step, and so no memory."""
    return View(0, 0, *_dense(buffer))
