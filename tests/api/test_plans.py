"""Plans: what they keep, and what they share."""

import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, entries, normal, typical

import primdispatch as pdx
from primdispatch.ops.weights import Prepared

X, W, B = normal(2, 4, 7, 8), normal(6, 4, 3, 3) / 6, normal(6)
Y = oracle.conv(X, W, B)


def test_a_plan_reads_only_the_form_of_its_source():
    plan = pdx.plan_conv(np.broadcast_to(np.float32(np.nan), X.shape), W, B)
    assert (plan.out_shape, plan.out_dtype) == (Y.shape, np.float32)
    assert_close(plan(X), Y)


def test_a_plan_takes_other_strides_than_the_planned():
    x, expected = X.transpose(0, 2, 3, 1), Y.transpose(0, 2, 3, 1)
    plan = pdx.plan_conv(x.copy(), W, B, layout="nhwc")
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for src in (x.copy(), x, unaligned):
        for order in "CF":
            out = np.full(expected.shape, np.nan, "float32", order)
            assert plan(src, out=out) is out
            assert_close(out, expected)


def test_a_plan_copies_its_arguments():
    w, b, padding = W.copy(), B.copy(), [0, 0]
    plan = pdx.plan_conv(X, w, b, padding=padding)
    w[...] = b[...] = padding[0] = 1
    assert_close(plan(X), Y)
    assert_close(plan.for_shape(X[:1].shape)(X[:1]), Y[:1])


@pytest.mark.parametrize("entry", entries())
def test_for_shape_runs_other_sizes_and_leaves_the_plan_alone(entry):
    case = typical(entry)
    x, w, b = case.data()
    plan = pdx.plan_conv(x, w, b, groups=case.groups, impl=entry)
    before = plan(x)
    for shape in [(3, x.shape[1], 4, 21), (x.shape[1], 5, 3), (0, *x.shape[1:])]:
        other = normal(*shape)
        expected = oracle.conv(other.reshape(-1, *shape[-3:]), w, b, groups=case.groups)
        assert_close(plan.for_shape(shape)(other), expected if len(shape) == 4 else expected[0])
    np.testing.assert_array_equal(plan(x), before)


def test_for_shape_shares_the_packed_weights(monkeypatch):
    plan = pdx.plan_conv(X, W, impl="indirect_gemm")
    monkeypatch.delattr(Prepared, "pack")
    x = normal(1, 4, 9, 9)
    assert_close(plan.for_shape(x.shape)(x), oracle.conv(x, W))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("old", "new"), [((2, 4, 4, 4), (4, 5, 4)), ((4, 4, 4), (3, 4, 5, 4))])
def test_for_shape_plans_for_a_dense_source_with_or_without_a_batch(layout, old, new):
    first, fresh = (
        pdx.plan_conv(normal(*s), W, layout=layout, max_isa="numpy") for s in (old, new)
    )
    assert first.for_shape(new).explain() == fresh.explain()


def test_for_shape_works_out_same_padding_anew():
    plan = pdx.plan_conv(X, W, padding="same", stride=2, max_isa="numpy")
    x = normal(1, 4, 10, 5)
    expected = oracle.conv(x, W, stride=(2, 2), padding=((0, 1), (1, 1)))
    assert_close(plan.for_shape(x.shape)(x), expected)


@pytest.mark.parametrize(
    "shape", [(2, 5, 7, 8), (2, 4, 2, 8), (7, 8), (2, 4, -1, 8), 7, (2**40,) * 3]
)
def test_for_shape_refuses_a_shape_that_does_not_fit(shape):
    with pytest.raises(pdx.InvalidArguments, match=r"shape|src"):
        pdx.plan_conv(X, W).for_shape(shape)
