"""Running a private model: on its captured graphs, or else in pieces."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from primdispatch import InvalidArguments, PerformanceWarning
from primdispatch.graph.explanation import Explanation, Row
from primdispatch.torch import threads
from primdispatch.torch.capture import (
    MISSING,
    Captures,
    Run,
    Snapshot,
    Uncapturable,
    cloned,
    seeds_kept,
)
from primdispatch.torch.compiled import compiler
from primdispatch.torch.converted import Converted, Shared

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Call(threading.local):
    """What this thread's call has run so far."""

    measured: list[Row] | None = None  # if it is being profiled

    def __init__(self) -> None:
        self.graphs: list[Converted] = []


class Runner:
    def __init__(self, model: Any, choices: Mapping[str, Any]) -> None:
        self.model, self.choices = model, choices
        self.signature = inspect.signature(model.forward)
        self.captures = Captures(model, self._converted)
        self._shared, self._this_call = Shared(choices), _Call()
        self._in_pieces: Callable[..., Any] | None = None
        self._latest: list[Converted] = []
        self._notes = [] if threads.runtime() else ["PyTorch has no OpenMP threads to share."]

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if torch.is_grad_enabled():
            if needs_gradient(args, kwargs):
                raise InvalidArguments(
                    "an input needs a gradient, which is not recorded; detach it"
                )
            with torch.no_grad():
                return self.call(args, kwargs)
        self._this_call.graphs = graphs = list[Converted]()
        result = self._run(*self._by_position(args, kwargs))
        self._latest = graphs
        return result

    def rehearse(self, args: Args, kwargs: Kwargs, fresh_model: Callable[[], Any]) -> None:
        """Compiles and packs. The first real call must still find the state that was given."""
        args, kwargs = self._by_position(args, kwargs)
        try:
            self.captures.rehearse(args, kwargs)
            self._latest = self._this_call.graphs[-1:]
        except Uncapturable as refusal:
            self._run_in_pieces(refusal)
            self.model = fresh_model()
            self.call(cloned(args), cloned(kwargs))
            self.model = fresh_model()

    def explain(self) -> Explanation:
        return Explanation.of((row for each in self._latest for row in each.explain()), self._notes)

    def profile(self, args: Args, kwargs: Kwargs) -> Explanation:
        with self.captures.lock, torch.no_grad(), seeds_kept():
            before = Snapshot(model=self.model)
            try:
                self._this_call.measured = rows = list[Row]()
                self.call(cloned(args), cloned(kwargs))
            finally:
                self._this_call.measured = None
                before.restore()
        return Explanation.of(rows, self._notes)

    def _by_position(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """So that naming an argument needs no other capture."""
        if not kwargs:
            return args, kwargs
        bound = self.signature.bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._in_pieces:
            try:
                return self.captures(args, kwargs)
            except Uncapturable as refusal:
                self._run_in_pieces(refusal)
                if refusal.result is not MISSING:
                    return refusal.result
        assert self._in_pieces
        # Otherwise each value of a counter would be compiled anew.
        with torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True):
            return self._in_pieces(self.model, args, kwargs)

    def _converted(self, module: GraphModule) -> Run:
        converted, this_call = Converted(module, self._shared), self._this_call

        def run(*inputs: Any) -> Any:
            this_call.graphs.append(converted)
            if this_call.measured is None:
                return converted.run(*inputs)
            results, rows = converted.profile(*inputs)
            this_call.measured += rows
            return results

        return run

    def _run_in_pieces(self, refusal: Uncapturable) -> None:
        with self.captures.lock:
            if self._in_pieces:
                return
            if self.captures.has_bounded_deque:  # Dynamo reads one as if it had no `maxlen`
                self._in_pieces = _called
                self._notes.append(f"It runs in PyTorch: it has a bounded deque, and {refusal}")
            else:
                backend = compiler(self._converted)
                self._in_pieces = torch.compile(_called, backend=backend, isolate_recompiles=True)
                self._notes.append(f"It runs in pieces, on torch.compile: {refusal}")
        warnings.warn(self._notes[-1], PerformanceWarning, stacklevel=1)


def _called(model: Any, args: Args, kwargs: Kwargs) -> Any:
    return model(*args, **kwargs)


def needs_gradient(args: Args, kwargs: Kwargs) -> bool:
    if not torch.is_grad_enabled():
        return False
    values = (*args, *kwargs.values())
    leaves = values if all(map(torch.is_tensor, values)) else pytree.tree_leaves(values)
    return any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in leaves)
