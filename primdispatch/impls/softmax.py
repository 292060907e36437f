"""Softmax in three passes over each line, which stays in cache: maximum, sum and result."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from primdispatch.backends.cpu.jit.builder import Builder, Lanes
from primdispatch.backends.cpu.jit.values import Int
from primdispatch.backends.cpu.jit.vector_math import VectorMath
from primdispatch.backends.cpu.jit.vectors import Vec
from primdispatch.backends.cpu.kernels import pixels
from primdispatch.backends.cpu.kernels.epilogue import VectorEpilogue
from primdispatch.backends.numpy.plain import plain_algorithms
from primdispatch.core.counting import round_up
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.types import F32
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.ops.lines import Softmax

_INSTRUCTIONS = 20
# A NaN is left out here, and spoils its line through the sum.
_LARGEST = pixels.Combine(-np.inf, Vec.larger)


@attrs.frozen
class SoftmaxKernel:
    isa: Isa
    dtype: str
    is_log: bool
    epilogue: VectorEpilogue

    def emit(self, k: Builder) -> None:
        first, stop = pixels.own_pixels(k)
        with k.loop(stop, first) as pixel:
            self._line(k, pixel)

    def _line(self, k: Builder, pixel: Int) -> None:
        line, m = k.array("src", self.dtype) + pixel * k.arg("src_pitch"), VectorMath()
        count = k.arg("channels")
        (largest,) = pixels.along_line(
            k, count, _LARGEST, lambda *at: [k.load(line + at[0], at[1])]
        )

        def power(at: Int, lanes: Lanes) -> list[Vec]:
            value = m.exp_of_negative(k.load(line + at, lanes) - largest)
            if not self.is_log:
                k.store(k.scratch + at, value)
            return [value]

        (total,) = pixels.along_line(k, count, pixels.SUM, power)
        factor = m.log(total) if self.is_log else 1.0 / total
        for at, _, lanes in pixels.channel_runs(k, 1):
            if self.is_log:
                value = k.load(line + at, lanes) - largest - factor
            else:
                value = k.load(k.scratch + at) * factor
            self.epilogue.store_pixel(k, value, pixel, at, lanes)


def _generated(p: Softmax, target: Target) -> Conf:
    assert target.isa
    kernel = SoftmaxKernel(target.isa, p.src.dtype, p.is_log, VectorEpilogue.of(p))
    line_bytes = round_up(p.channels, target.isa.lanes) * F32.itemsize
    return pixels.pixel_conf(p, target, kernel, "a line at a time", _INSTRUCTIONS, line_bytes)


def _softmax(dtype: np.dtype[Any], p: Softmax, src: Array) -> Array:
    values = src.astype(dtype)
    values -= values.max(-1, keepdims=True)
    powers = np.exp(values)
    total = powers.sum(-1, np.float64, keepdims=True).astype(dtype)
    return np.asarray(values - np.log(total) if p.is_log else powers / total)


ALGORITHMS = plain_algorithms("lines", _generated, _softmax, passes=14)
