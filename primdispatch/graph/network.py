"""A function of arrays as one program, which is made again, cheaply, for each new size."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch import impls
from primdispatch.backends.numpy.buffers import aligned_empty
from primdispatch.core.program import Program, Progress, Run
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
from primdispatch.graph.places import Output
from primdispatch.graph.primitives import Store
from primdispatch.graph.progress import slow_start
from primdispatch.graph.schedule import Lowered, Schedule
from primdispatch.graph.sizes import Tape, Values
from primdispatch.host.lru import ByteLru, Lock

CHOICES = {"impl", "skip", "heuristics", "threads", "max_isa", "max_scratch", "fpmath"}
CHOICES |= {"deterministic", "engine"}
_PROGRAM_BYTES_KEPT, _FEWEST_PROGRAMS_KEPT, _GRAPHS_KEPT = 32 << 20, 4, 16
_STEP_BYTES, _PROGRAM_STEPS = 600, 16  # a program takes as much as so many steps, beside its own
_GPU_STEP_BYTES = 16 << 10  # each size has kernels of its own there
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


class _Sized(NamedTuple):
    """A graph, and the values of its tape for one call."""

    graph: _Graph
    values: Values


class _Loaded(NamedTuple):
    """It keeps few objects, since there may be hundreds of programs for the collector to walk."""

    run: Run
    results: list[Form]
    sized: _Sized


class Network:
    """`build` makes the graph from a node for each array and a `Size` for each integer of a call.

    It is called again only for sizes that fail a guard. Any number of threads may call a network.
    """

    def __init__(
        self, build: Build, attr: Attr, store: Store | None = None, *, fuses: bool = True
    ) -> None:
        self._build, self._attr, self._store, self._fuses = build, attr, store or Store(), fuses
        self._graphs: list[_Graph] = []
        self._programs: ByteLru[_Loaded] = ByteLru(_PROGRAM_BYTES_KEPT)
        self._gpu = OnGpu(attr.engine) if attr.engine and attr.engine != "cpu" else None
        self._lender, self._lock = self._gpu.workspaces if self._gpu else self._store.lender, Lock()
        self._latest: _Sized | None = None

    def __call__(self, *arguments: Array | int) -> list[Array]:
        """Arrays must be NumPy's, aligned and in the machine's byte order. The results are new.

        On CUDA they may also be tensors or CuPy's. Then so are the results, and it does not wait.
        """
        if self._gpu:
            on_device, like = self._gpu.arguments(arguments)
            run, forms, self._latest = self._loaded(on_device)
            return self._gpu.results(run, forms, on_device, like)
        run, forms, self._latest = self._loaded(arguments)
        results = [aligned_empty(*form) for form in forms]
        run(*[each for each in arguments if type(each) is not int], *results)
        return results

    def prepare(self, *arguments: Array | int) -> list[Form]:
        """Compile and pack for calls like this one, and give the forms of their results."""
        return self._loaded(self._placed(arguments)).results

    def explain(self, *arguments: Array | int) -> list[Row]:
        """It packs the weights, but compiles no layer."""
        with self._lock:
            return self._rows(self._sized(self._placed(arguments)))

    def latest_rows(self) -> list[Row]:
        """`explain` of the latest call, whose arrays need not be kept for it."""
        return self._rows(self._latest) if self._latest else []

    def profile(self, *arguments: Array | int) -> list[Row]:
        """`explain`, with the median time that each row takes among the others."""
        sized = self._loaded(placed := self._placed(arguments)).sized
        measure = self._gpu.row_seconds if self._gpu else self._row_seconds
        rows = zip(self._rows(sized), measure(self._lowered(sized), placed), strict=True)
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

    def _rows(self, sized: _Sized) -> list[Row]:
        with self._lock, slow_start() as progress:
            return [row() for row in self._lowered(sized, progress).rows]

    def _lowered(self, sized: _Sized, progress: Progress = lambda done: None) -> Lowered:
        with self._lock:
            return sized.graph.schedule.lower(sized.values, engine_for(self._attr), progress)

    def _loaded(self, arguments: Sequence[Any]) -> _Loaded:
        key = tuple([a if type(a) is int else (a.shape, a.dtype, a.strides) for a in arguments])
        loaded = self._programs.get(key)
        if loaded is None:
            with self._lock, slow_start() as progress:
                loaded = self._programs.get(key) or self._load(arguments, key, progress)
        return loaded

    def _load(self, arguments: Sequence[Any], key: Any, progress: Progress) -> _Loaded:
        sized = self._sized(arguments)
        program, results, _, _, known_bytes = self._lowered(sized, progress)
        # Later programs rarely compile, and showing progress takes a pass of its own.
        run = program.engine.load(program, self._lender, None if self._latest else progress)
        step_bytes = _GPU_STEP_BYTES if self._gpu else _STEP_BYTES
        nbytes = known_bytes + step_bytes * (len(program.steps) + _PROGRAM_STEPS)
        loaded = _Loaded(run, results, sized)
        self._programs.put(key, loaded, min(nbytes, _PROGRAM_BYTES_KEPT // _FEWEST_PROGRAMS_KEPT))
        return loaded

    def _sized(self, arguments: Sequence[Any]) -> _Sized:
        kinds = [type(a) is int or (a.ndim, a.dtype) for a in arguments]
        numbers = [n for a in arguments for n in ((a,) if type(a) is int else a.shape + a.strides)]
        # The oldest goes first, so that a size keeps its graph.
        for graph in self._graphs:
            if graph.kinds == kinds and (values := graph.tape.values_for(numbers)) is not None:
                return _Sized(graph, values)
        graph = self._traced(arguments, kinds)
        self._graphs = [*self._graphs[1 - _GRAPHS_KEPT :], graph]
        return _Sized(graph, graph.tape.hints)

    def _traced(self, arguments: Sequence[Any], kinds: Any) -> _Graph:
        tape, given, inputs = Tape(), list[Any](), dict[Node, Form]()
        for each in arguments:
            if type(each) is int:
                given.append(tape.input(each))
                continue
            given.append(node := Node("input", {}, tuple(map(tape.input, each.shape)), each.dtype))
            inputs[node] = Form(node.shape, each.dtype, tuple(map(tape.input, each.strides)))
        outputs = [o if isinstance(o, Output) else Output(o) for o in self._build(*given)]
        nodes = [output.node for output in outputs]
        # Folded weights would be f32, which takes tensor cores twice as long.
        nodes = passes.optimised(nodes, not self._gpu) if self._fuses else passes.lowered(nodes)
        outputs = [output._replace(node=node) for output, node in zip(outputs, nodes, strict=True)]
        return _Graph(kinds, tape, Schedule(inputs, outputs, tape, self._attr, self._store))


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
