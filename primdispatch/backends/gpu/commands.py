"""A program's steps, loaded: runs of launches, and calls on the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch.backends.gpu.arrays import DeviceArray
from primdispatch.backends.gpu.device import Buffer, Device, Graph, Order, Queue
from primdispatch.backends.gpu.source import Spec
from primdispatch.core.program import Call, Launch, Progress, Step
from primdispatch.core.view import Form, View
from primdispatch.host.cpu import core_budget
from primdispatch.host.lru import ByteLru

_KERNEL_BYTES = 64 << 10


class _Kernel(NamedTuple):
    loaded: Any
    parameters: tuple[str, ...]


_kernels: ByteLru[_Kernel] = ByteLru(64 << 20)


@attrs.define
class Replay:
    """A graph, and where each slot started when it was last bound."""

    graph: Graph
    starts: list[int | None]


class Launches:
    """Neighbouring launches. Each run brings a buffer for each of the program's slots."""

    def __init__(self, kernels: Sequence[Any], views: Sequence[Sequence[View]]) -> None:
        self._kernels, self._views = kernels, views
        self._users: dict[int, set[int]] = {}  # by slot, the launches that touch it
        for index, own in enumerate(views):
            for view in (view for view in own if type(view.buffer) is int):
                self._users.setdefault(view.buffer, set()).add(index)

    def __call__(self, queue: Queue, slots: Sequence[Buffer], replays: Any = None) -> None:
        """With `replays`, the mapping that keeps this queue's graphs, they go as one graph."""
        replay = None if replays is None else replays.get(self)
        if replay:
            self._rebind(replay, slots)
        else:
            orders: list[Order] = [
                (kernel, self._buffers(index, slots)) for index, kernel in enumerate(self._kernels)
            ]
            if replays is None or not (graph := queue.graph(orders)):
                queue.launch(orders)
                return
            replay = replays[self] = Replay(graph, [slot.address for slot in slots])
        queue.replay(replay.graph)

    def _buffers(self, index: int, slots: Sequence[Buffer]) -> list[Buffer]:
        return [_place(view, slots) for view in self._views[index]]

    def _rebind(self, replay: Replay, slots: Sequence[Buffer]) -> None:
        starts, stale = replay.starts, set[int]()
        for slot, users in self._users.items():
            if starts[slot] != slots[slot].address:
                starts[slot] = None  # until all are done, in case of Ctrl-C
                stale |= users
        if stale:
            for index in stale:
                replay.graph.rebind(index, self._buffers(index, slots))
            replay.starts = [slot.address for slot in slots]


class HostCall:
    """Its function gets a `DeviceArray` for each view."""

    def __init__(self, step: Call) -> None:
        self._function, *self._arguments = step

    def __call__(self, queue: Queue, slots: Sequence[Buffer], replays: Any = None) -> None:
        def resolved(each: Any) -> Any:
            is_view = isinstance(each, View)
            return DeviceArray(queue, _place(each, slots), Form.of(each)) if is_view else each

        self._function(*map(resolved, self._arguments))


def commands_of(
    device: Device, steps: Sequence[Step], progress: Progress | None
) -> list[Launches | HostCall]:
    kernels = _compiled(device, (s.kernel for s in steps if isinstance(s, Launch)), progress)
    commands: list[Launches | HostCall] = []
    for kind, neighbours in itertools.groupby(steps, type):
        group: list[Any] = list(neighbours)
        if kind is not Launch:
            commands += map(HostCall, group)
            continue
        views = [
            [_on_device(device, step.views[name]) for name in kernels[step.kernel].parameters]
            for step in group
        ]
        commands.append(Launches([kernels[step.kernel].loaded for step in group], views))
    return commands


def _compiled(
    device: Device, specs: Iterable[Spec], progress: Progress | None
) -> dict[Spec, _Kernel]:
    def compiled(spec: Spec) -> _Kernel:
        source = spec.source(device.gpu)
        kernel = _Kernel(device.load(source), tuple(each.name for each in source.parameters))
        _kernels.put((device, spec), kernel, _KERNEL_BYTES)
        return kernel

    found: dict[Spec, Any] = {spec: _kernels.get((device, spec)) for spec in specs}
    missing = [spec for spec, kernel in found.items() if kernel is None]
    pool = ThreadPoolExecutor(core_budget())
    each: Callable[..., Any] = pool.map if device.compiles_in_parallel and len(missing) > 1 else map
    try:
        for index, kernel in enumerate(each(compiled, missing)):
            found[missing[index]] = kernel
            if progress:
                progress(index / len(missing))
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def _on_device(device: Device, view: View) -> View:
    """An executor's own table comes as a dense host array."""
    if type(view.buffer) is not np.ndarray:
        return view
    table = DeviceArray(None, device.keep(view.buffer), Form.of(view.buffer))
    return View(table, view.offset, *Form.of(view))


def _place(view: View, slots: Sequence[Buffer]) -> Buffer:
    start: Buffer = slots[view.buffer] if type(view.buffer) is int else view.buffer.buffer
    return start.at(view.offset)
