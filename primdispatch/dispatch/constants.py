"""The values of scales and zero points, as the operands that executors read."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from primdispatch.arrays.blocked import converted
from primdispatch.arrays.buffers import read_only
from primdispatch.core.problem import Problem
from primdispatch.core.steps import given
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.quantisation import PER_CALL

Values = Mapping[str, float]  # in place of those of the attributes, for one call
AS_PLANNED: Values = MappingProxyType({})


class Constants:
    def __init__(self, p: Problem, attr: Attr, keep: Callable[[Array], Array] = np.asarray) -> None:
        """`keep` puts the planned values where the executor reads them."""
        self._p, self._dtype = p, NUMPY_DTYPES[p.step_dtype]
        self._names = [step.constant for step in p.operand_steps]
        self._names += ["src_zero_point"] * p.has_src_zero_point
        self._arrays = {
            name: keep(self._array(getattr(attr, name)))
            for name in given(attr, "weights_scale", *PER_CALL)
        }
        self._added_to_bias = None if "dst_zero_point" in self._names else attr.dst_zero_point
        self.any = any(self._names) or self._added_to_bias is not None

    def among(
        self, bias: Array | None, operands: Sequence[Any], values: Values = AS_PLANNED
    ) -> tuple[Array | None, list[Any]]:
        """From the caller's bias and operands, the executor's."""
        arrays = {**self._arrays, "bias": bias}
        arrays |= {name: self._array(value) for name, value in values.items()}
        own = iter(operands)
        everything = [arrays[name] if name else next(own) for name in self._names]
        if self._added_to_bias is not None:
            offsets = np.zeros(self._p.out_channels) + (0 if bias is None else bias.reshape(-1))
            offsets += values.get("dst_zero_point", self._added_to_bias)
            bias = converted(offsets, NUMPY_DTYPES["s32"])
        return bias if self._p.has_bias else None, everything

    def _array(self, value: Any) -> Array:
        return read_only(np.array(value, self._dtype).reshape(1, 1, 1, 1, -1))
