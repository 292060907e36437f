"""Bad input names its argument, and leaves `out` as it was."""

import numpy as np
import pytest
from support.cases import normal

import primdispatch as pdx

X, W = normal(2, 4, 7, 8), normal(6, 4, 3, 3)
SHAPE = (2, 6, 5, 6)
NOT_ARRAYS = [None, "text", {}, [[1], [2, 3]]]

BAD = {
    "src": [
        *NOT_ARRAYS,
        1.0,
        X[0, 0],
        X[None],
        X[:, :3],
        X[:, :, :2],
        X[..., :0],
        X + 0j,
        np.ma.array(X),
    ],
    "weights": [*NOT_ARRAYS, W[0, 0], W[None, None], W[:, :3], W[:0], W + 0j, W.astype(object)],
    "bias": ["text", 1.0, normal(5), normal(1, 6), normal(6) + 0j],
    "stride": [0, -1, 1.0, True, None, "1", (1,), (1, 1, 1), (1, 0), 2**70],
    "dilation": [0, 1.5, (1, 1, 1)],
    "padding": ["full", None, 0.0, (1,), (1, 1, 1, 1), ((1, 2, 3), 0), ("same", 1), -3, 2**70],
    "padding_mode": ["wrap", None],
    "groups": [0, 2, 4, 1.0, True],
    "layout": ["ncw", "nChw8c", "any", 1],
    "weights_layout": ["nchw", "oiw", ["oihw"]],
    "algorithm": ["fft", None],
    "post_ops": ["swoosh", [None], [["relu"]], [np.tanh], ["relu"] * 1000],
    "dst_dtype": ["f8", complex],
    "impl": ["fastest", "winograd:sse", "numpy", "", 1],
    "skip": ["slowest", ["winograd", 1]],
    "heuristics": ["best", None],
    "threads": [0, -1, 1.0, True, 10**9],
    "max_isa": ["sse", 2],
    "max_scratch": [-1, "1MB"],
    "fpmath": ["fast"],
    "deterministic": ["yes", None],
    "engine": ["tpu", "cuda:-1"],
    "strides": [1],  # an unknown keyword
}


@pytest.mark.parametrize(
    ("name", "value"),
    [pytest.param(n, v, id=f"{n}-{i}") for n, values in BAD.items() for i, v in enumerate(values)],
)
def test_a_bad_argument(name, value):
    pdx.conv(X, W)  # a remembered good call must not let a similar bad one through
    arguments, out = {"src": X, "weights": W, name: value}, np.zeros(SHAPE, "float32")
    with pytest.raises(pdx.InvalidArguments, match=name) as error:
        pdx.conv(**arguments, out=out)
    assert isinstance(error.value, ValueError)
    assert len(str(error.value)) < 400
    assert not out.any()
    with pytest.raises(pdx.InvalidArguments, match=name):
        pdx.plan_conv(**arguments)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((2, 6, 6, 5), "float32"),
        np.zeros(SHAPE[1:], "float32"),
        np.zeros(SHAPE, "float64"),
        np.zeros(SHAPE, ">f4"),
        np.zeros(SHAPE).tolist(),
        np.ma.zeros(SHAPE, "float32"),
        read_only(np.zeros(SHAPE, "float32")),
        np.lib.stride_tricks.as_strided(np.zeros(99, "float32"), SHAPE, (4, 4, 4, 4)),
    ],
    ids=["shape", "rank", "type", "swapped", "list", "masked", "read-only", "self-overlap"],
)
def test_a_wrong_out(out):
    with pytest.raises(pdx.InvalidArguments, match="out"):
        pdx.conv(X, W, out=out)
    with pytest.raises(pdx.InvalidArguments, match="out"):
        pdx.plan_conv(X, W)(X, out)
    assert not np.any(out)


@pytest.mark.parametrize(
    ("post_op", "operands"),
    [
        ("relu", [normal(1)]),
        (pdx.Binary("add"), ()),
        (pdx.Binary("add"), None),
        (pdx.Binary("add"), normal(1, 6)),
        (pdx.Binary("add"), [normal(7)]),
        (pdx.Binary("add"), [normal(1, *SHAPE)]),
        (pdx.Binary("add"), [1j]),
        (pdx.Binary("add", (6, 1, 1)), [normal(*SHAPE)]),
        (pdx.Binary("add", dtype="f64"), [normal(*SHAPE)]),
    ],
)
def test_wrong_operands(post_op, operands):
    out = np.zeros(SHAPE, "float32")
    with pytest.raises(pdx.InvalidArguments, match="operands"):
        pdx.conv(X, W, post_ops=post_op, operands=operands, out=out)
    with pytest.raises(pdx.InvalidArguments, match="operands"):
        pdx.plan_conv(X, W, post_ops=post_op, max_isa="numpy")(X, out, operands)
    assert not out.any()


@pytest.mark.parametrize("src", [X[:1], X[0], X.transpose(0, 1, 3, 2), X.astype("float64"), None])
def test_a_source_that_differs_from_the_plans(src):
    out = np.zeros(SHAPE, "float32")
    with pytest.raises(pdx.InvalidArguments, match="src"):
        pdx.plan_conv(X, W)(src, out)
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"post_ops": [pdx.Sum()]}, "out"),
        ({"deterministic": True, "heuristics": "measure"}, "deterministic"),
        ({"thread": 2}, "'threads'"),
        ({"padding": 2**39}, "padding"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(pdx.InvalidArguments, match=message):
        pdx.conv(X, W, **options)


@pytest.mark.parametrize("name", ["out", "operands"])
def test_a_plan_takes_out_and_operands_only_when_called(name):
    with pytest.raises(pdx.InvalidArguments, match=name) as error:
        pdx.plan_conv(X, W, **{name: None})
    assert "did you mean" not in str(error.value)


def test_a_refusal_leaves_out_alone():
    out = np.zeros(SHAPE, "float32")
    with pytest.raises(pdx.Unimplemented):
        pdx.conv(X, W, impl="pointwise", out=out)
    assert not out.any()
