"""A primitive fitted to a caller's arrays: what `conv` and plans share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from primdispatch.api.describe import Description, Source
from primdispatch.api.inputs import as_output, expect
from primdispatch.api.operands import binaries, fitted
from primdispatch.arrays.buffers import aligned_empty
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.post_ops import Sum
from primdispatch.dispatch import verbose
from primdispatch.dispatch.primitive import primitive_for
from primdispatch.errors import InvalidArguments


class Call:
    def __init__(self, source: Source, description: Description) -> None:
        self.source, self.data = source, description.data
        self.primitive = primitive_for(description.desc, description.attr, description.usage)
        self.execution = self.primitive.execution
        self.run_unpacked = verbose.timed(self.execution.run_unpacked, self.primitive.report)
        self.src_is_dense = not description.usage.irregular_src
        self.binaries = binaries(description.post_ops)
        self.needs_out = any(isinstance(op, Sum) for op in description.post_ops)
        self.out_shape = description.out_shape
        self.out_dtype = NUMPY_DTYPES[description.desc.dst.dtype]
        self.stored_order = description.stored_order
        self._weights = description.weights
        self._stored_shape = self.data.pick(self.out_shape, self.stored_order)
        self._from_stored = tuple(map(self.stored_order.index, self.data.letters))

    def weights_view(self, weights: Array) -> Array:
        return self._weights.view(weights).reshape(self.execution.conf.packing.shape)

    def operand_views(self, operands: Sequence[Array]) -> list[Array]:
        return [self.data.view(a) for a in fitted(operands, self.binaries, self.out_shape)]

    def output(self, out: Any) -> Array:
        if out is not None:
            array = as_output("out", out)
            expect("out", array, self.out_shape, self.out_dtype)
            return array
        if self.needs_out:
            raise InvalidArguments("out is missing: a Sum post-op adds what it holds")
        return aligned_empty(self._stored_shape, self.out_dtype).transpose(self._from_stored)

    def dense_strides(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
        """Of an array that is stored in the same order as the result, with or without a batch."""
        own = self.data.letters.removeprefix("n")
        sizes = dict(zip(reversed(own), reversed(shape), strict=False))
        strides, step = {}, dtype.itemsize
        for letter in reversed(self.stored_order.removeprefix("n")):
            strides[letter] = step
            step *= sizes.get(letter, 1)
        return ((step,) * len(shape) + tuple(strides[letter] for letter in own))[len(own) :]
