"""Steps that are worked out once, on stand-ins, and then serve every layer that is alike."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from primdispatch.core.program import Launch, Loop, Program, Step
from primdispatch.core.view import View

# `attrs.evolve` would take longer than all the rest.
_AFTER_VIEWS = operator.attrgetter(*list(attrs.fields_dict(Launch))[2:])


class Template:
    """`add` puts the steps for some views into the program, as it would for `views`."""

    def __init__(
        self,
        add: Callable[[Mapping[str, View]], None],
        views: Mapping[str, View],
        program: Program,
    ) -> None:
        # Stand-ins lie in slots below 0, and are as far from an aligned address as the views are.
        alignment, first = program.engine.alignment, len(program.steps)
        self._skews = [view.offset % alignment for view in views.values()]
        self.strides = [view.strides for view in views.values()]
        add(
            {
                name: View(~index, view.offset % alignment, view.shape, view.dtype, view.strides)
                for index, (name, view) in enumerate(views.items())
            }
        )
        self._steps = program.steps[first:]
        del program.steps[first:]

    def steps(self, views: Mapping[str, View]) -> list[Step]:
        """For views of the same forms, in the same order."""
        return self._moved(self._steps, list(views.values()))

    def _moved(self, steps: Sequence[Step], places: list[View]) -> list[Step]:
        skews = self._skews

        def moved(view: Any) -> Any:
            if type(view) is not View or type(slot := view.buffer) is not int or slot >= 0:
                return view
            place = places[~slot]
            offset = place.offset + view.offset - skews[~slot]
            return View(place.buffer, offset, view.shape, view.dtype, view.strides)

        result: list[Step] = []
        for step in steps:
            if isinstance(step, Launch):
                views = {name: moved(view) for name, view in step.views.items()}
                result.append(Launch(step.kernel, views, *_AFTER_VIEWS(step)))
            elif isinstance(step, Loop):

                def body(index: int, loop: Loop = step) -> list[Step]:
                    return self._moved(loop.body(index), places)

                result.append(attrs.evolve(step, body=body))
            else:
                result.append(tuple(map(moved, step)))
        return result
