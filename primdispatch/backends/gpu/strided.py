"""What a kernel is told of each array that it gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from primdispatch.backends.gpu.indices import Index, dot
from primdispatch.backends.gpu.source import ALIGNMENT
from primdispatch.core.strides import Shape
from primdispatch.core.view import Dtype, View
from primdispatch.desc.dtypes import type_name


def stored_type(dtype: Dtype) -> str:
    """The name under which kernels know this type."""
    return "u8" if dtype.kind == "b" else str(type_name(dtype))


class Strided(NamedTuple):
    dtype: str
    strides: Shape  # in elements
    alignment: int = ALIGNMENT  # in bytes, of its first element

    @classmethod
    def of(cls, view: View) -> Strided:
        axes = zip(view.shape, view.strides, strict=True)
        strides = tuple(step // view.itemsize if size > 1 else 0 for size, step in axes)
        return cls(stored_type(view.dtype), strides, math.gcd(view.offset, ALIGNMENT))

    def offset(self, cells: Sequence[Index]) -> Index:
        """Of the element with these indices. Those of the last axes may be left out."""
        return dot(cells, self.strides[: len(cells)])


Arrays = tuple[tuple[str, Strided], ...]  # by role. Unlike a dict, it can be part of a key
