"""Running one conf: packing its weights, and picking the route that suits each call's arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from primdispatch.arrays import buffers
from primdispatch.arrays.blocked import Data
from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Problem
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.dispatch.bands import Limits, Staged, expected_staging, fills_padding
from primdispatch.dispatch.route import Route, is_dense, stored
from primdispatch.host.isa import Isa
from primdispatch.kernels.runner import GeneratedRunner


class Execution:
    """It holds no weights, and any number of threads may call it at once."""

    def __init__(self, p: Problem, conf: Conf, isa: Isa | None, limits: Limits) -> None:
        self.problem, self.conf, self.isa, self._limits = p, conf, isa, limits
        self._dtype = p.arithmetic.dtype
        self._packed_shape = (conf.packing.size,)
        self._packed_dtype = NUMPY_DTYPES[conf.packing.dtype]
        self._fills_padding = fills_padding(p)
        self._sources = [step.source for step in p.steps if step.has_operand]
        self._routes: dict[Staged, Route] = {}
        self._usual = self._route(expected_staging(p, conf)) if p.batch else None
        self.scratch_bytes = self._usual.scratch_bytes if self._usual else 0

    def shortcut(
        self, packed: Array, bias: Array | None, as_data: Callable[[Array], Array]
    ) -> Callable[[Array, Array], None] | None:
        """A function of (src, dst) that checks nothing, unless there are operands.

        The arrays must be dense as their descriptors say, and must not overlap.
        `as_data` gives their (n, d, h, w, c) views.
        """
        route = self._usual
        if route is None or self._sources or not self.problem.src.dense_as:
            return None
        if isinstance(route.whole, GeneratedRunner):
            return route.whole.bound(packed, bias)
        return route.taped(packed, bias, as_data)

    def pack(self, weights: Array) -> Array:
        """`weights` are (g, oc, ic, kd, kh, kw)."""
        packed = buffers.aligned_empty(self._packed_shape, self._packed_dtype)
        self._pack_into(packed, weights)
        return packed

    def run_unpacked(
        self,
        src: Data,
        weights: Array,
        bias: Array | None,
        dst: Data,
        operands: Sequence[Array],
        as_described: bool = False,
    ) -> None:
        """`as_described` vouches that the data is dense as its descriptors say, and apart."""
        buffer = buffers.borrow(self._packed_shape[0] * self._packed_dtype.itemsize)
        packed: Array = np.ndarray(self._packed_shape, self._packed_dtype, buffer)
        self._pack_into(packed, weights)
        if as_described and self._usual and not operands:
            self._usual.run(src, packed, bias if bias is None else self._dense(bias), dst, ())
        else:
            self.run(src, packed, bias, dst, operands)
        buffers.give_back(buffer)

    def run(
        self, src: Data, packed: Array, bias: Array | None, dst: Data, operands: Sequence[Array]
    ) -> None:
        """Data and operands are indexed (n, d, h, w, c); operands may have axes of size 1."""
        if not self._usual:
            return
        conf, dtype, target = self.conf, self._dtype, stored(dst)
        # Outputs are written while inputs are still being read.
        if np.may_share_memory(stored(src), target):
            src = src.copy()
        if bias is not None:
            bias = self._dense(bias.copy() if np.may_share_memory(bias, target) else bias)
        staged_operands: tuple[bool, ...] = ()
        if operands:
            pairs = list(zip(self._sources, operands, strict=True))
            operands = [self._operand(source, operand, dst) for source, operand in pairs]
            staged_operands = tuple(
                not is_dense(operand, conf.dst_layout, dtype)
                for source, operand in zip(self._sources, operands, strict=True)
                if source == "full"
            )
        staged = Staged(
            self._fills_padding or not is_dense(src, conf.src_layout, dtype),
            not is_dense(dst, conf.dst_layout, dtype),
            staged_operands,
        )
        (self._routes.get(staged) or self._route(staged)).run(src, packed, bias, dst, operands)

    def _route(self, staged: Staged) -> Route:
        self._routes[staged] = Route(self.problem, self.conf, self.isa, staged, self._limits)
        return self._routes[staged]

    def _pack_into(self, packed: Array, weights: Array) -> None:
        with np.errstate(all="ignore"):
            self.conf.packing.pack(weights, packed, self._limits.threads)

    def _dense(self, values: Array) -> Array:
        flags = values.flags
        if values.dtype == self._dtype and flags.c_contiguous and flags.aligned:
            return values
        with np.errstate(all="ignore"):
            return values.astype(self._dtype, order="C")

    def _operand(self, source: str, operand: Array, dst: Data) -> Array:
        if np.may_share_memory(operand, stored(dst)):
            operand = operand.copy(order="K")
        if source == "scalar":
            return self._dense(operand)
        shape = dst.shape if source == "full" else (1, 1, 1, 1, dst.shape[-1])
        if operand.shape != shape:
            operand = np.broadcast_to(operand, shape)
        return operand if source == "full" else self._dense(operand)
