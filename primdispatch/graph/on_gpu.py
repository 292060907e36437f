"""A network's calls on a GPU engine: where its arguments are, and where its results go."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from primdispatch.backends.gpu import libraries
from primdispatch.backends.gpu.arrays import DeviceArray
from primdispatch.backends.gpu.device import Unavailable
from primdispatch.backends.gpu.engine import GpuEngine
from primdispatch.backends.gpu.workspaces import Workspaces
from primdispatch.core.program import Run
from primdispatch.core.view import Form
from primdispatch.errors import InvalidArguments
from primdispatch.graph.schedule import Lowered

_PROFILE_SECONDS, _PROFILE_ROUNDS = 1.0, (3, 50)


class OnGpu:
    def __init__(self, name: str) -> None:
        self._engine, self.workspaces = GpuEngine(name), Workspaces()
        try:
            self._device_name = self._engine.device.name
        except Unavailable as error:
            raise InvalidArguments(f"engine is {name!r}, but {error.with_fix}") from None

    def arguments(self, given: Sequence[Any]) -> tuple[list[Any], DeviceArray | None]:
        """The integers, and each array on the device; and the first array that was there before."""
        arguments, on_host, first = list(given), {}, None
        for index, each in enumerate(given):
            if type(each) is np.ndarray:
                on_host[str(index)] = each
            elif type(each) is not int:
                arguments[index] = self._imported(f"argument {index}", each)
                first = first or arguments[index]
        if on_host:
            copies = self._engine.addressable(on_host | ({"first": first} if first else {}), {})
            for name in on_host:
                arguments[int(name)] = copies[name]
        return arguments, first

    def _imported(self, name: str, value: Any) -> DeviceArray:
        if not libraries.is_on_cuda(value):
            raise InvalidArguments(f"{name} must be NumPy's or a CUDA array, not {type(value)}")
        array = libraries.imported(name, value)
        if array.device != self._device_name:
            raise InvalidArguments(
                f"{name} is on {array.device}, but the engine is {self._engine.name}: "
                "move one of them"
            )
        return libraries.aligned(array)

    def results(
        self, run: Run, forms: Sequence[Form], arguments: Sequence[Any], like: DeviceArray | None
    ) -> list[Any]:
        """Those of one run: in the library of `like`, or without that on the host."""
        arrays = [each for each in arguments if type(each) is not int]
        if like:
            results = [libraries.empty_like(like, form) for form in forms]
            run(*arrays, *results)
            return [result.buffer.owner for result in results]
        queue = self._engine.queue_of(arrays)
        results = [DeviceArray.empty(queue, form) for form in forms]
        run(*arrays, *results)
        return [result.to_host() for result in results]

    def row_seconds(self, lowered: Lowered, arguments: Sequence[Any]) -> list[float]:
        """What each row adds to the time of all that run before it.

        Waiting after each row would take longer than most rows do, and undo their overlap.
        """
        arrays = [each for each in arguments if type(each) is not int]
        program, queue = lowered.program, self._engine.queue_of(arrays)
        arrays += [DeviceArray.empty(queue, form) for form in lowered.results]
        beginnings = (program.with_steps(program.steps[:end]) for end in [0, *lowered.ends])
        runs = [self._engine.load(each, self.workspaces) for each in beginnings]
        best, (fewest, most), stop = [math.inf] * len(runs), _PROFILE_ROUNDS, math.inf
        for count in range(1, most + 1):
            for index, run in enumerate(runs):
                start = time.perf_counter()
                run(*arrays)
                queue.finish()
                best[index] = min(best[index], time.perf_counter() - start)
            stop = min(stop, time.perf_counter() + _PROFILE_SECONDS)
            if count >= fewest and time.perf_counter() > stop:
                break
        return list(np.diff(np.minimum.accumulate(best[::-1])[::-1]).tolist())
