"""Checking the operands of `Binary` post-ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.post_ops import Binary, PostOp, broadcast_shape
from primdispatch.errors import InvalidArguments

NO_OPERANDS = ()


def binaries(post_ops: Iterable[PostOp]) -> tuple[Binary, ...]:
    return tuple(op for op in post_ops if isinstance(op, Binary))


def operand_arrays(
    operands: Any, ops: Sequence[Binary], read: Callable[[str, Any], Array]
) -> list[Array]:
    if not isinstance(operands, tuple | list):
        raise InvalidArguments(f"operands must be a list of arrays, got {checks.shown(operands)}")
    if len(operands) != len(ops):
        raise InvalidArguments(
            f"operands has {len(operands)} arrays, but post_ops has {len(ops)} Binary"
        )
    return [read(f"operands[{index}]", operand) for index, operand in enumerate(operands)]


def fitted(arrays: Sequence[Array], ops: Sequence[Binary], result: tuple[int, ...]) -> list[Array]:
    """Each operand with as many axes as the result, once it is known to suit its post-op."""
    views = []
    for index, (array, op) in enumerate(zip(arrays, ops, strict=True)):
        name = f"operands[{index}]"
        if op.dtype and array.dtype != NUMPY_DTYPES[op.dtype]:
            raise InvalidArguments(
                f"{name} has dtype {array.dtype}, but its Binary says {op.dtype}"
            )
        declared = result if op.shape is None else (1,) * (len(result) - len(op.shape)) + op.shape
        if array.shape != declared:
            shape = broadcast_shape(name, array.shape, declared)
            array = array[(None,) * (len(shape) - array.ndim) + (...,)]
        views.append(array)
    return views
