"""What `conv` takes for arrays and options, and what it gives back."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, entries, normal, typical
from support.layers import Margins

import primdispatch as pdx

X, W, B = normal(2, 4, 7, 8), normal(6, 4, 3, 3) / 6, normal(6)
Y = oracle.conv(X, W, B)


def sliced(a):
    larger = np.full([2 * n + 1 for n in a.shape], np.nan, a.dtype)
    view = larger[(slice(1, None, 2),) * a.ndim]
    view[...] = a
    return view


def unaligned(a):
    view = np.ndarray(a.shape, a.dtype, bytearray(a.nbytes + 1), offset=1)
    view[...] = a
    return view


def in_records(a):
    view = np.zeros(a.shape, [("flag", "u1"), ("value", a.dtype)])["value"]
    view[...] = a
    return view


WRITABLE = {
    "sliced": sliced,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "fortran": lambda a: a.copy(order="F"),
    "unaligned": unaligned,
    "in records": in_records,
}
VIEWS = WRITABLE | {
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "broadcast": lambda a: np.broadcast_to(a[..., :1], a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


@pytest.mark.parametrize("entry", entries())
@pytest.mark.parametrize("kind", VIEWS)
def test_any_view_serves_as_any_array(entry, kind):
    x, w, b = map(VIEWS[kind], (case := typical(entry)).data())
    sums = oracle.conv(x, w, b, groups=case.groups)
    old, operand = normal(*sums.shape), VIEWS[kind](normal(*sums.shape, seed=1))
    out = WRITABLE.get(kind, np.copy)(old)
    fused = {"post_ops": [pdx.Sum(), pdx.Binary("mul")], "operands": [operand]}
    assert pdx.conv(x, w, b, groups=case.groups, out=out, impl=entry, **fused) is out
    assert_close(out, (sums + old) * operand)


@pytest.mark.parametrize("entry", entries("depthwise"))
@pytest.mark.parametrize("window", [{}, {"stride": (2, 2)}, {"dilation": (1, 2)}], ids=str)
@pytest.mark.parametrize("size", [(7, 14), (1, 9)])  # with one row, threads share the channels
def test_arrays_may_start_anywhere_in_a_cache_line(entry, window, size):
    fused = ("sum", ("mul", "full"), ("add", "channel"))
    case = typical(entry, 144, size).but(channels_last=True, post_ops=fused, **window)
    for starts in ([0], [4], [16], [60], [0, 32], [48, 0, 20]):
        margins = Margins(filler=-77, starts=itertools.cycle(starts))
        case.check(place=margins, impl=entry, threads=2)
        margins.assert_untouched()


@pytest.mark.parametrize("entry", entries())
@pytest.mark.parametrize("shift", [0, 3, -50])
def test_out_may_overlap_the_source(entry, shift):
    case = typical(entry)
    x, w, b = case.data()
    expected = oracle.conv(x, w, b, groups=case.groups, padding=case.padding)
    x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    buffer = np.zeros(x.size + expected.size + 100, "float32")
    src = buffer[50:][: x.size].reshape(x.shape)
    out = buffer[50 + shift :][: expected.size].reshape(expected.shape)
    src[...] = x
    options = {"groups": case.groups, "padding": case.padding, "layout": "nhwc", "impl": entry}
    assert_close(pdx.plan_conv(src, w, b, **options)(src, out), expected)


@pytest.mark.parametrize("entry", entries("indirect_gemm", "reference"))
@pytest.mark.parametrize("name", ["weights", "bias", "operand"])
def test_out_may_overlap_the_other_inputs(entry, name):
    out, inputs = (
        np.zeros(Y.shape, "float32"),
        {"weights": W, "bias": B, "operand": normal(*Y.shape)},
    )
    expected, values = Y + inputs["operand"], inputs[name]
    inputs[name] = out.ravel()[: values.size].reshape(values.shape)
    inputs[name][...] = values
    w, b, operand = inputs.values()
    pdx.conv(X, w, b, post_ops=pdx.Binary("add"), operands=[operand], out=out, impl=entry)
    assert_close(out, expected)


@pytest.mark.parametrize(
    ("src", "weights", "result"),
    [
        ("float32", "float64", "float32"),
        ("float64", "int8", "float64"),
        ("float16", "float64", "float16"),
        (ml_dtypes.bfloat16, "float32", ml_dtypes.bfloat16),
        (">f8", ">f4", "float64"),
        ("bool", "bool", "float32"),
        ("uint8", "float64", "float32"),
        ("int8", "int16", "float32"),
        (">u2", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("uint64", "int64", "float64"),
    ],
)
def test_the_source_sets_the_type(src, weights, result):
    x, w = np.abs(X * 9).astype(src), (W * 20).astype(weights)
    expected = oracle.conv(x, w.astype(result), B.astype(result))
    for y in (pdx.conv(x, w, B), pdx.plan_conv(x, w, B, max_isa="numpy")(x)):
        assert y.dtype == result
        assert_close(y, expected)


@pytest.mark.parametrize("dtype", ["f16", np.float64, ml_dtypes.bfloat16])
def test_dst_dtype(dtype):
    y = pdx.conv(X, W, B, dst_dtype=dtype)
    assert y.dtype == (np.float16 if dtype == "f16" else dtype)
    assert_close(y, Y)


def test_lists_serve_as_arrays_and_tuples():
    y = pdx.conv(
        [[1, 2, 3, 4]], [[[1, 10]]], [5], stride=[2], padding=[[1, 1]], dilation=np.array([1])
    )
    assert y.tolist() == [[15, 37, 9]]


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"padding": 2}, ((2, 2), (2, 2))),
        ({"padding": (1, 0)}, ((1, 1), (0, 0))),
        ({"padding": (-1, (0, 3))}, ((-1, -1), (0, 3))),
        ({"padding": ((-9, 6), (5, -8))}, ((-9, 6), (5, -8))),
        ({"padding": "valid"}, ((0, 0), (0, 0))),
        ({"padding": "same", "stride": (2, 2)}, ((1, 1), (0, 1))),
        ({"padding": "same", "stride": (7, 4), "dilation": (1, 3)}, ((0, 0), (1, 2))),
    ],
)
def test_forms_of_padding(options, padding):
    assert_close(
        pdx.conv(X, W, B, **options), oracle.conv(X, W, B, **options | {"padding": padding})
    )


def test_a_source_without_a_batch_axis():
    assert_close(pdx.conv(X[1], W, B), Y[1])
    assert_close(pdx.conv(X[1].transpose(1, 2, 0), W, B, layout="nhwc"), Y[1].transpose(1, 2, 0))


def test_the_result_is_stored_like_the_source():
    assert pdx.conv(X, W).flags.c_contiguous
    last = X.transpose(0, 2, 3, 1).copy()
    assert pdx.conv(last, W, layout="nhwc").flags.c_contiguous
    y = pdx.conv(last.transpose(0, 3, 1, 2), W, B)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_close(y, Y)


def test_results_do_not_share_memory():
    assert not np.shares_memory(pdx.conv(X, W), pdx.conv(X, W))


def test_overflow_is_a_value_whatever_numpys_error_state():
    with np.errstate(all="raise"):
        y = pdx.conv(np.full((1, 4), 1e30, "float32"), [[[1e30]], [[1e300]], [[1e-300]]])
    assert y[:, 0].tolist() == [np.inf, np.inf, 0]


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2"])
def test_a_large_source_with_swapped_bytes_is_not_copied_as_it_lies(dtype):
    x = np.rint(100 * normal(1, 32, 32, 32)).astype(dtype)
    y = pdx.plan_conv(x, np.ones((32, 32, 1, 1)), layout="nhwc")(x)
    np.testing.assert_array_equal(y, x.sum(axis=-1, keepdims=True).repeat(32, axis=-1))
