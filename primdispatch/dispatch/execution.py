"""Running one conf: packing its weights, and picking the route that suits each call's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primdispatch.arrays import buffers
from primdispatch.arrays.blocked import Data, converted
from primdispatch.arrays.executor import Permuted
from primdispatch.core.implementation import Conf
from primdispatch.core.post_ops import Step
from primdispatch.core.problem import Problem
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.dispatch.bands import Limits, Staged, expected_staging, fills_padding
from primdispatch.dispatch.constants import AS_PLANNED, Constants, Values
from primdispatch.dispatch.prepared import Prepared
from primdispatch.dispatch.route import Route, is_dense, stored
from primdispatch.host.isa import Isa
from primdispatch.kernels.reorder import copy_for
from primdispatch.kernels.runner import GeneratedRunner

View = Callable[[Array], Array]  # gives a caller's array as (n, d, h, w, c)


class Execution:
    """It holds no weights, and any number of threads may call it at once.

    Weights come in the descriptor's logical order, in any shape that has those axes.
    """

    def __init__(self, p: Problem, conf: Conf, isa: Isa | None, limits: Limits, attr: Attr) -> None:
        self.problem, self.conf, self.isa, self._limits = p, conf, isa, limits
        self.packing = Prepared.of(p, conf.packing)
        self._constants = Constants(p, attr)
        self._packed_shape = (conf.packing.size,)
        self._packed_dtype = NUMPY_DTYPES[conf.packing.dtype]
        self._fills_padding = fills_padding(p)
        self._routes: dict[Staged, Route] = {}
        self._usual = self._route(expected_staging(p, conf)) if p.batch else None
        self.scratch_bytes = self._usual.scratch_bytes if self._usual else 0

    def shortcut(
        self, packed: Array, bias: Array | None, as_src: View, as_dst: View
    ) -> Callable[..., None] | None:
        """A function of (src, dst, *operands) that checks nothing, where there is one.

        The arrays must be dense as their descriptors say, and must not overlap. Operands have
        their steps' types, and all the channels unless they are scalars.
        """
        route, p = self._usual, self.problem
        steps = p.operand_steps
        if route is None or not (p.src.dense_as and p.dst.dense_as):
            return None
        if any(step.constant and step.source == "full" for step in steps):
            return None
        given = [at for at, step in enumerate(steps) if not step.constant]
        bias, fixed = self._constants.among(bias, [None] * len(given))
        bias = None if bias is None else self._bias(bias)
        for at, step in enumerate(steps):
            if step.constant:
                fixed[at] = buffers.read_only(self._small_operand(step, fixed[at]))
        if not isinstance(whole := route.whole, GeneratedRunner):
            return None if given else route.taped(packed, bias, fixed, as_src, as_dst)
        if not given:
            return whole.bound(packed, bias, fixed)

        def run(src: Array, dst: Array, *operands: Array) -> None:
            everything = fixed.copy()
            for at, operand in zip(given, operands, strict=True):
                everything[at] = operand
            whole.run(src, packed, bias, dst, everything)

        return run

    def pack(self, weights: Array) -> Array:
        packed = buffers.aligned_empty(self._packed_shape, self._packed_dtype)
        self.packing.pack(weights, packed, self._limits.threads)
        return packed

    def keep(self, bias: Array | None) -> Array | None:
        """A plan's bias, for many calls of `run`."""
        return bias

    def run_unpacked(
        self,
        src: Data,
        weights: Array,
        bias: Array | None,
        dst: Data,
        operands: Sequence[Array],
        values: Values = AS_PLANNED,
        as_described: bool = False,
    ) -> None:
        """`as_described` vouches that the data is dense as its descriptors say, and apart."""
        if not self._usual:
            return
        buffer = packed = None
        if self.conf.in_place and not np.may_share_memory(weights, stored(dst)):
            packed = self.conf.in_place(self.packing.for_executor(weights))
        if packed is None:
            buffer = buffers.borrow(self._packed_shape[0] * self._packed_dtype.itemsize)
            packed = np.ndarray(self._packed_shape, self._packed_dtype, buffer)
            self.packing.pack(weights, packed, self._limits.threads)
        if as_described and not operands and not self._constants.any:
            self._usual.run(src, packed, bias if bias is None else self._bias(bias), dst, ())
        else:
            self.run(src, packed, bias, dst, operands, values)
        if buffer is not None:
            buffers.give_back(buffer)

    def run(
        self,
        src: Data,
        packed: Array,
        bias: Array | None,
        dst: Data,
        operands: Sequence[Array],
        values: Values = AS_PLANNED,
    ) -> None:
        """Data and operands are indexed (n, d, h, w, c); operands may have axes of size 1."""
        if not self._usual:
            return
        p, conf, target = self.problem, self.conf, stored(dst)

        def apart(array: Any) -> Any:
            """Outputs are written while inputs are still being read."""
            overlaps = np.may_share_memory(stored(array), target) and not p.reads_only
            return array.copy(order="K") if overlaps else array

        src, operands, staged_operands = apart(src), list(operands), []
        if np.may_share_memory(packed, target):
            original, packed = packed, buffers.aligned_empty(packed.shape, packed.dtype)
            packed[...] = original
        if self._constants.any:
            bias, operands = self._constants.among(bias, operands, values)
        if bias is not None:
            bias = self._bias(apart(bias))
        for at, step in enumerate(p.operand_steps):
            operand = apart(operands[at])
            if step.dtype is None:
                operands[at] = self._small_operand(step, operand)
                continue
            if operand.shape != dst.shape:
                operand = np.broadcast_to(operand, dst.shape)
            operands[at] = operand
            staged_operands.append(not is_dense(operand, conf.dst_layout, step.dtype))
        staged = Staged(
            self._fills_padding or not is_dense(src, conf.src_layout, p.src.dtype),
            not is_dense(dst, conf.dst_layout, p.dst.dtype),
            tuple(staged_operands),
        )
        (self._routes.get(staged) or self._route(staged)).run(src, packed, bias, dst, operands)

    def weights_gradient(self, src: Data, diff_dst: Data) -> Array:
        """Dense, as (g, oc, ic, kd, kh, kw) of the problem."""
        assert isinstance(self.conf.packing, Permuted)
        totals = buffers.aligned_empty(self._packed_shape, self._packed_dtype)
        totals.fill(0)
        self.run(src, totals, None, diff_dst, ())
        p, sums = self.problem, self.conf.packing.unpacked(totals)
        gradient = np.empty(sums.shape, sums.dtype)
        # As data whose channels are the outputs, which both sides hold in one run or the other.
        shape = (p.groups, 1, p.ic, p.taps, p.oc)
        sides = (np.moveaxis(side, 1, -1).reshape(shape) for side in (gradient, sums))
        copy, *arguments = copy_for(self.isa, self._limits.threads)(*sides)
        copy(*arguments)
        return converted(gradient, NUMPY_DTYPES[p.weights.dtype])

    def _route(self, staged: Staged) -> Route:
        self._routes[staged] = Route(self.problem, self.conf, self.isa, staged, self._limits)
        return self._routes[staged]

    def _bias(self, bias: Array) -> Array:
        return _dense(bias, self.problem.bias_dtype, (self.problem.out_channels,))

    def _small_operand(self, step: Step, operand: Array) -> Array:
        count = 1 if step.source == "scalar" else self.problem.out_channels
        return _dense(operand, self.problem.step_dtype, (1, 1, 1, 1, count))


def _dense(values: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    if values.shape != shape:
        values = np.broadcast_to(values.reshape(-1), shape)
    flags = values.flags
    if values.dtype == NUMPY_DTYPES[dtype] and flags.c_contiguous and flags.aligned:
        return values
    with np.errstate(all="ignore"):
        return values.astype(NUMPY_DTYPES[dtype], order="C")
