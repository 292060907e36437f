"""A function of arrays as one program, which is made again, cheaply, for each new size."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch import impls
from primdispatch.backends.numpy.buffers import Lender, aligned_empty
from primdispatch.core.program import Program, Run
from primdispatch.core.view import Form
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr, attr_from_keywords
from primdispatch.desc.dtypes import Array
from primdispatch.dispatch import entries
from primdispatch.dispatch.walk import engine_for
from primdispatch.errors import InvalidArguments
from primdispatch.graph import passes
from primdispatch.graph.explanation import Row
from primdispatch.graph.nodes import Node
from primdispatch.graph.on_gpu import OnGpu
from primdispatch.graph.places import Output, Unsuited
from primdispatch.graph.primitives import Store
from primdispatch.graph.progress import slow_start
from primdispatch.graph.schedule import Lowered, Schedule
from primdispatch.graph.sizes import Tape
from primdispatch.host.lru import ByteLru, Lock

CHOICES = {"impl", "skip", "heuristics", "threads", "max_isa", "max_scratch", "fpmath"}
CHOICES |= {"deterministic", "engine"}
_PROGRAMS_KEPT, _GRAPHS_KEPT = 64, 16
_PROFILE_SECONDS, _PROFILE_RUNS = 0.3, (3, 200)

Build = Callable[..., Sequence[Node | Output]]


def network_attr(keywords: dict[str, Any], others: tuple[str, ...] = ()) -> Attr:
    """From the fields that choose an implementation. `others` are the caller's own keywords."""
    attr = attr_from_keywords(keywords, others)
    for name in keywords.keys() - CHOICES:
        raise InvalidArguments(f"{checks.shown(name)} belongs to one layer, not to a network")
    listed = (algorithm for algorithms in impls.LISTS.values() for algorithm in algorithms)
    entries.check_names(entries.expand(tuple(listed), "cpu"), attr)
    return attr


class _Graph(NamedTuple):
    kinds: list[Any]  # of the arguments: all that is no size
    tape: Tape
    schedule: Schedule


class _Loaded(NamedTuple):
    run: Run
    lowered: Lowered


class Network:
    """`build` makes the graph from a node for each array and a `Size` for each integer of a call.

    It is called again only for sizes that fail a guard. Any number of threads may call a network.
    """

    def __init__(
        self, build: Build, attr: Attr, store: Store | None = None, *, fuses: bool = True
    ) -> None:
        self._build, self._attr, self._store, self._fuses = build, attr, store or Store(), fuses
        self._graphs: list[_Graph] = []
        self._programs: ByteLru[_Loaded] = ByteLru(_PROGRAMS_KEPT)
        self._gpu = OnGpu(attr.engine) if attr.engine and attr.engine != "cpu" else None
        self._lender, self._lock = self._gpu.workspaces if self._gpu else Lender(), Lock()

    def __call__(self, *arguments: Array | int) -> list[Array]:
        """Arrays must be NumPy's, aligned and in the machine's byte order. The results are new.

        On CUDA they may also be tensors or CuPy's. Then so are the results, and it does not wait.
        """
        if self._gpu:
            on_device, like = self._gpu.arguments(arguments)
            run, lowered = self._loaded(on_device)
            return self._gpu.results(run, lowered.results, on_device, like)
        run, lowered = self._loaded(arguments)
        results = [aligned_empty(*form) for form in lowered.results]
        run(*[each for each in arguments if type(each) is not int], *results)
        return results

    def prepare(self, *arguments: Array | int) -> list[Form]:
        """Compile and pack for calls like this one, and give the forms of their results."""
        return self._loaded(self._placed(arguments)).lowered.results

    def explain(self, *arguments: Array | int) -> list[Row]:
        return [row() for row in self._loaded(self._placed(arguments)).lowered.rows]

    def profile(self, *arguments: Array | int) -> list[Row]:
        """`explain`, with the median time that each row takes among the others."""
        placed = self._placed(arguments)
        measure = self._gpu.row_seconds if self._gpu else self._row_seconds
        rows = zip(
            self.explain(*arguments), measure(self._loaded(placed).lowered, placed), strict=True
        )
        return [attrs.evolve(row, seconds=measured, is_measured=True) for row, measured in rows]

    def _placed(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._gpu.arguments(arguments)[0] if self._gpu else arguments

    def _row_seconds(self, lowered: Lowered, arguments: Sequence[Any]) -> list[float]:
        clock = list[float]()
        program = _with_clock(lowered, clock)
        run = program.engine.load(program, self._lender)
        arrays = [each for each in arguments if type(each) is not int]
        arrays += [aligned_empty(*form) for form in lowered.results]
        (fewest, most), end = _PROFILE_RUNS, time.perf_counter() + _PROFILE_SECONDS
        for count in range(1, most + 1):
            run(*arrays)
            if count >= fewest and time.perf_counter() > end:
                break
        return list(np.median(np.diff(np.reshape(clock, (count, -1))), axis=0).tolist())

    def _loaded(self, arguments: Sequence[Any]) -> _Loaded:
        key = tuple([a if type(a) is int else (a.shape, a.dtype, a.strides) for a in arguments])
        loaded = self._programs.get(key)
        if loaded is None:
            with self._lock:
                loaded = self._programs.get(key) or self._load(arguments)
                self._programs.put(key, loaded, 1)
        return loaded

    def _load(self, arguments: Sequence[Any]) -> _Loaded:
        forms, engine = (
            [Form.of(a) for a in arguments if type(a) is not int],
            engine_for(self._attr),
        )
        kinds = [type(a) is int or (a.ndim, a.dtype) for a in arguments]
        sizes = [n for a in arguments for n in ((a,) if type(a) is int else a.shape)]
        known = (graph for graph in self._graphs if graph.kinds == kinds)
        with slow_start() as progress:
            for graph in itertools.chain(known, [None]):
                graph = graph or self._traced(arguments, kinds, forms)
                if (values := graph.tape.values_for(sizes)) is None:
                    continue
                try:
                    lowered = graph.schedule.lower(forms, values, engine, progress)
                except Unsuited:
                    continue
                return _Loaded(engine.load(lowered.program, self._lender, progress), lowered)
        raise AssertionError("a graph serves the sizes that it was made for")

    def _traced(self, arguments: Sequence[Any], kinds: Any, forms: list[Form]) -> _Graph:
        tape = Tape()
        given = [
            tape.input(a)
            if type(a) is int
            else Node("input", {}, tuple(map(tape.input, a.shape)), a.dtype)
            for a in arguments
        ]
        outputs = [o if isinstance(o, Output) else Output(o) for o in self._build(*given)]
        nodes = [output.node for output in outputs]
        # Folded weights would be f32, which takes tensor cores twice as long.
        nodes = passes.optimised(nodes, not self._gpu) if self._fuses else passes.lowered(nodes)
        outputs = [output._replace(node=node) for output, node in zip(outputs, nodes, strict=True)]
        inputs = [each for each in given if isinstance(each, Node)]
        schedule = Schedule(inputs, outputs, forms, tape.hints, self._attr, self._store)
        self._graphs = [_Graph(kinds, tape, schedule), *self._graphs[: _GRAPHS_KEPT - 1]]
        return self._graphs[0]


def _with_clock(lowered: Lowered, clock: list[float]) -> Program:
    """The same program, which notes the time before its first row and after each."""
    program = lowered.program

    def tick() -> None:
        program.engine.finish()
        clock.append(time.perf_counter())

    steps: list[Any] = [(tick,)]
    for start, stop in itertools.pairwise([0, *lowered.ends]):
        steps += [*program.steps[start:stop], (tick,)]
    return program.with_steps(steps)
