"""Calls that were worked out once, to be made again on other arrays of the same form.

A large layer pushes the interpreter out of the caches. Slicing and reshaping anew on each call
would then take a quarter of a millisecond, where making the finished views takes microseconds.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from primdispatch.arrays.buffers import address
from primdispatch.core.implementation import Call
from primdispatch.desc.dtypes import Array


class Tape:
    """`bases` are contiguous and apart. Arguments that are no view of one are kept as they are."""

    def __init__(self, calls: Iterable[Call], bases: Sequence[Array]) -> None:
        self._calls = [
            (function, [_place(argument, bases) for argument in arguments])
            for function, *arguments in calls
        ]

    def play(self, bases: Sequence[Array]) -> None:
        for function, places in self._calls:
            function(
                *[
                    kept if shape is None else np.ndarray(shape, kept, bases[base], offset, strides)
                    for shape, kept, base, offset, strides in places
                ]
            )


def _place(argument: Any, bases: Sequence[Array]) -> tuple[Any, Any, int, int, Any]:
    if isinstance(argument, np.ndarray):
        if not argument.size:  # a view would keep its base alive
            return None, np.empty(argument.shape, argument.dtype), 0, 0, None
        for index, base in enumerate(bases):
            if 0 <= (offset := address(argument) - address(base)) < base.nbytes:
                return argument.shape, argument.dtype, index, offset, argument.strides
        # A reshape that had to copy would be replayed with the values of the first call.
        assert not argument.flags.writeable, "only read-only arrays may be kept on a tape"
    return None, argument, 0, 0, None
