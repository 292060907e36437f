"""An `out` that shares memory with any input gives the right result."""

import itertools

import attrs
import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, entries_of, normal, typical, widest_entries_of
from support.layers import assert_same
from support.operations import Case, DataGradient, Product, Transposed

import primdispatch as pdx


def inside(buffer, values, offset=0):
    """A copy of the values in these bytes."""
    view = np.ndarray(values.shape, values.dtype, buffer, offset)
    view[...] = values
    return view


def check_each_input(call, inputs):
    """`call(*inputs, out)` gives the bits that it gives apart, which other tests check."""
    expected = call(*inputs, None)
    for at, values in enumerate(inputs):
        for offset in (0, 128, 256):
            buffer = np.zeros(values.nbytes + expected.nbytes + 256, np.uint8)
            shared = [*inputs[:at], inside(buffer, values, offset), *inputs[at + 1 :]]
            out = np.ndarray(expected.shape, expected.dtype, buffer, 128)
            assert_same(call(*shared, out), expected)


def check_operation(case, entry):
    x, w, last = case.data()
    x, w = map(np.ascontiguousarray, (case.stored(x), case.stored_weights(w)))
    options = case.options() | {"impl": entry, "threads": 1}
    if isinstance(case, DataGradient):
        check_each_input(
            lambda dy, w, out: pdx.conv_backward_data(dy, w, x.shape, out=out, **options),
            [np.ascontiguousarray(case.stored(last)), w],
        )
        return
    function, make = getattr(pdx, case.function), getattr(pdx, f"plan_{case.function}")
    shape = make(x, w, last, impl="reference", **case.options()).out_shape
    row = (1, shape[1], 1, 1) if not getattr(case, "channels_last", True) else shape[-1:]
    operands = [normal(*shape), normal(*row)]
    options["post_ops"] = [pdx.Binary("add", dtype="f32"), pdx.Binary("mul", row)]
    check_each_input(
        lambda x, w, b, full, row, out: function(x, w, b, operands=[full, row], out=out, **options),
        [x, w, last, *operands],
    )
    plan = make(x, w, last, **options)
    check_each_input(lambda x, full, row, out: plan(x, out, [full, row]), [x, *operands])


@pytest.mark.shapes
@pytest.mark.parametrize(("of", "entry"), widest_entries_of(Case, Transposed, Product))
def test_each_entry(of, entry):
    check_operation(typical(entry, of=of), entry)


@pytest.mark.parametrize(
    ("of", "dtype"),
    [
        *itertools.product([Case, Transposed, Product], ["float64", "float16", "uint8"]),
        (DataGradient, "float32"),
    ],
)
def test_each_type(of, dtype):
    check_operation(typical("gemm", channels=6, of=of).but(dtype=dtype), "reference")


@pytest.mark.parametrize(("of", "entry"), entries_of(Product))
def test_a_matrix_is_squared_in_place_and_added_to_itself(of, entry):
    a = normal(*[4 if "gemv" in entry else 50] * 2)
    expected = oracle.matmul(a, a) + a
    assert_close(pdx.matmul(a, a, post_ops=pdx.Sum(), out=a, impl=entry), expected)


def test_a_product_whose_batch_is_reordered_may_overwrite_its_inputs():
    for at in range(2):
        arrays = [normal(3, 2, 5, 5), normal(1, 2, 5, 5, seed=1)]
        expected, out = oracle.matmul(*arrays), np.zeros((3, 2, 5, 5), "float32")
        arrays[at] = inside(out, arrays[at])
        assert_close(pdx.matmul(*arrays, out=out), expected)


def test_a_primitives_gradients_may_overwrite_its_inputs():
    desc = pdx.ConvDesc.parse("mb1ic4ih6oc4kh3ph1", tag="nchw", prop_kind="backward_weights")
    desc = attrs.evolve(desc, bias=pdx.MemoryDesc((4,), "f32", "x"))
    x, dy = normal(1, 4, 6, 6), normal(1, 4, 6, 6, seed=1)
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1),) * 2}
    expected = oracle.conv_backward_weights(x, dy, (4, 4, 3, 3), **window)
    dw, db = dy.reshape(4, 4, 3, 3), x.ravel()[:4]
    pdx.Convolution(desc).execute(src=x, diff_dst=dy, diff_weights=dw, diff_bias=db)
    assert_close(dw, expected[0])
    assert_close(db, expected[1])


def test_a_destination_may_overwrite_packed_weights():
    desc = pdx.MatmulDesc(*(pdx.MemoryDesc((64, 64), "f32", tag) for tag in ("ab", "any", "ab")))
    primitive, a, b = pdx.Matmul(desc), normal(64, 64), normal(64, 64, seed=1)
    packed = pdx.reorder(pdx.Memory(desc.src, b), primitive.weights_desc)
    out = np.asarray(packed).view("float32").ravel()[: 64 * 64].reshape(64, 64)
    assert_close(primitive.execute(a, packed, dst=out), oracle.matmul(a, b))
