"""From `numpy.matmul`'s shapes to a descriptor."""

import math

import attrs
import numpy as np
from numpy.lib.stride_tricks import as_strided

from primdispatch.api.describe import (
    Description,
    Form,
    Request,
    attr_of,
    check_size,
    types_for,
    with_operands_described,
)
from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.folding import Folding
from primdispatch.core.problem import Usage
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.matmul import MatmulDesc, product_shape
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.post_ops import broadcast_shape
from primdispatch.errors import InvalidArguments


@attrs.frozen
class _Views:
    """A 1-D `a` is one row and a 1-D `b` one column, and the result lacks that axis."""

    folding: Folding
    has_rows: bool
    has_columns: bool

    def as_matrices(self, array: Array) -> Array:
        """For an array with the axes of the result."""
        array = array if self.has_columns else array[..., None]
        return array if self.has_rows else array[..., None, :]

    def src(self, array: Array) -> Array:
        return self.folding.src(array)

    def dst(self, array: Array) -> Array:
        return self.folding.dst(self.as_matrices(array))

    def weights(self, array: Array) -> Array:
        return array

    def operand(self, array: Array) -> Array:
        return self.folding.operand(self.as_matrices(np.atleast_1d(array)))

    def bias(self, array: Array) -> Array:
        return self.operand(array)

    def write_back(self, view: Array, result: Array) -> None:
        self.folding.write_back(view, self.as_matrices(result))


def _hollow(form: Form) -> Array:
    """An array of this form, whose values must not be read."""
    return as_strided(np.empty(1, form.dtype), form.shape, form.strides, writeable=False)


def _weights_tag(weights: Form, ndim: int) -> str:
    """Where a single call can read them as they lie."""
    matrices, letters = _hollow(weights), "abcd"[:ndim]
    if matrices.flags.c_contiguous:
        return letters
    is_transposed = matrices.ndim > 1 and matrices.mT.flags.c_contiguous
    return _transposed_tag(ndim) if is_transposed else "any"


def _transposed_tag(ndim: int) -> str:
    letters = "abcd"[:ndim]
    return letters[:-2] + letters[-1] + letters[-2]


def describe_matmul(request: Request) -> Description:
    attr, a, b = attr_of(request), request.src.shape, request.weights.shape
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise InvalidArguments(f"{name} is a scalar, but matmul needs at least one axis")
    columns = b if len(b) > 1 else (*b, 1)
    ndim = max(len(a), len(columns))
    left, right = ((1,) * (ndim - len(shape)) + shape for shape in (a, columns))
    try:
        full = product_shape(left, right)
    except InvalidArguments as error:
        raise InvalidArguments(f"a {a} and b {b} cannot be multiplied: {error}") from None
    out_shape = (*full[:-2], *full[-2:-1] * (len(a) > 1), *full[-1:] * (len(b) > 1))
    check_size(out_shape, f"a {a} times b {b}")
    folding, types = Folding.of(full, right), types_for(request, attr, left[-1])

    # The descriptor has at most two batch axes: one for the weights' own, and one for the others.
    images, _, repeats, rows = folding.extent
    batch = [size for size in ((images, images), (repeats, 1)) if size[0] != 1]
    dims = (*(size for size, _ in batch), rows, full[-1])
    weights_dims = (*(size for _, size in batch), *right[-2:])

    def to_logical(shape: Shape) -> Shape:
        count = shape[-1] if len(b) > 1 else 1
        return (count,) if math.prod(shape) == count else dims

    bias, is_once = None, request.operands is not None
    if request.bias is not None:
        shape = to_logical(broadcast_shape("bias", request.bias.shape, out_shape))
        bias = MemoryDesc(shape, types.bias, "abx")
    weights_tag = _weights_tag(request.weights, len(dims)) if is_once else "any"
    src, src_tag = folding.in_order(_hollow(request.src)), "any"
    is_dense = src.flags.c_contiguous
    if not is_dense and repeats == 1 and src.mT.flags.c_contiguous:
        is_dense, src_tag = True, _transposed_tag(len(dims))
    desc = MatmulDesc(
        MemoryDesc((*dims[:-1], left[-1]), types.src, src_tag),
        MemoryDesc(weights_dims, types.weights, weights_tag),
        MemoryDesc(dims, types.dst),
        bias,
    )
    stored = [axis for axis in folding.order if full[axis] != 1]
    return Description(
        desc,
        with_operands_described(attr, request, types, out_shape, to_logical),
        Usage(
            is_once,
            not is_dense or request.src.dtype != NUMPY_DTYPES[types.src],
            stored != sorted(stored),
        ),
        _Views(folding, len(a) > 1, len(b) > 1),
        out_shape,
        attr.post_ops,
    )
