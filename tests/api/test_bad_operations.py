"""Bad input to deconvolution, matmul, the gradients and quantisation names its argument."""

import numpy as np
import pytest
from support.layers import full_range, normal

import primdispatch as pdx

X, W, Y = normal(2, 4, 7, 8), normal(6, 4, 3, 3), normal(2, 6, 5, 6)
BYTES = {"src": full_range(*X.shape, dtype="uint8"), "weights": full_range(*W.shape)}
SCALES = ["big", np.nan, np.inf, 1e39, 1j, [], [1.0, 2.0]]
POINTS = ["1", 0.5, True, [], [1, 2], 256, -129]

# Each function's good arguments, and bad values for some of them.
FUNCTIONS = {
    "conv_transpose": (
        {"src": Y, "weights": W},
        {
            "src": [X, Y[0, 0], Y[..., :0], Y + 0j],
            "weights": [W[:5], W[:, :0], W[0, 0]],
            "bias": [normal(6)],
            "groups": [4, 0],
            "output_padding": [-1, 1.0, (0, 0, 0), None, 2**70],
            "padding": [4, "full"],
            "padding_mode": ["reflect"],
            "weights_layout": ["iow", "nchw"],
            "stride": [0, 2**45],
            "impl": ["indirect_gemm", "gemv"],
        },
    ),
    "matmul": (
        {"a": normal(2, 3, 4), "b": normal(2, 4, 5)},
        {
            "a": [1.0, None, normal(3, 5), normal(3, 3, 4), normal(3, 4) + 0j],
            "b": [1.0, "text", normal(5), normal(5, 4)],
            "bias": [normal(4), normal(7, 2, 3, 5)],
            "stride": [1],
            "impl": ["winograd"],
        },
    ),
    "conv_backward_data": (
        {"diff_dst": Y, "weights": W, "src_shape": X.shape},
        {
            "diff_dst": [Y[:1], Y[:, :5], Y[..., :5], Y[0], None],
            "src_shape": [None, 7, (2, 4, 7), (2, 5, 7, 8), (2, 4, -7, 8), (2, 4, 7.0, 8)],
            "padding_mode": ["reflect"],
            "output_padding": [1],
        },
    ),
    "conv_backward_weights": (
        {"src": X, "diff_dst": Y, "weights_shape": W.shape},
        {
            "diff_dst": [Y[:1], Y[:, :5], Y[..., :5], Y[0], None],
            "weights_shape": [None, 3, (6, 4, 3, -3), (6, 4, 3.0, 3)],
            "padding_mode": ["reflect"],
            "post_ops": ["relu"],
            "out": [W.copy()],
        },
    ),
    "conv": (
        BYTES | {"dst_dtype": "u8"},
        {
            "src_scale": SCALES,
            "weights_scale": [*SCALES, np.ones((2, 3))],
            "dst_scale": [*SCALES, 0, 1e-60],
            "src_zero_point": [*POINTS, -1],
            "weights_zero_point": [*POINTS, 128],
            "dst_zero_point": [*POINTS, -1],
        },
    ),
}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        pytest.param(function, name, value, id=f"{function}-{name}-{index}")
        for function, (_, bad) in FUNCTIONS.items()
        for name, values in bad.items()
        for index, value in enumerate(values)
    ],
)
def test_a_bad_argument(function, name, value):
    good = FUNCTIONS[function][0]
    result = getattr(pdx, function)(**good)  # a remembered good call must not let a bad one through
    arguments = good | {name: value}
    if "backward" not in function:
        with pytest.raises(pdx.InvalidArguments, match=rf"\b{name}\b"):
            getattr(pdx, f"plan_{function}")(**arguments)
        arguments["out"] = np.zeros_like(result)
    with pytest.raises(pdx.InvalidArguments, match=rf"\b{name}\b") as error:
        getattr(pdx, function)(**arguments)
    assert len(str(error.value)) < 400
    assert f"mean {name!r}" not in str(error.value)
    assert "backward" in function or not arguments["out"].any()


@pytest.mark.parametrize("name", ["dst_scale", "dst_zero_point"])
def test_the_destinations_values_need_its_type(name):
    with pytest.raises(pdx.InvalidArguments, match="dst_dtype"):
        pdx.conv(**BYTES, **{name: 2})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("src_scale", np.nan),
        ("dst_scale", 0),
        ("src_zero_point", 256),
        ("dst_zero_point", -1),
        ("weights_scale", 2.0),
        ("src_scales", 2.0),
    ],
)
def test_a_bad_value_in_a_plans_call(name, value):
    values = {"src_scale": 1, "src_zero_point": 1, "dst_scale": 1, "dst_zero_point": 1}
    plan = pdx.plan_conv(**BYTES, dst_dtype="u8", max_isa="numpy", **values)
    out = np.zeros(plan.out_shape, "uint8")
    with pytest.raises((pdx.InvalidArguments, TypeError), match=name):
        plan(BYTES["src"], out, **{name: value})
    assert not out.any()


@pytest.mark.parametrize("name", ["src_scale", "src_zero_point"])
def test_a_value_that_was_not_planned_is_used_or_refused(name):
    plan = pdx.plan_conv(**BYTES, dst_dtype="f32", max_isa="numpy")
    try:
        y = plan(BYTES["src"], **{name: 2})
    except pdx.InvalidArguments as error:
        message = str(error)
    else:
        np.testing.assert_array_equal(y, pdx.conv(**BYTES, dst_dtype="f32", **{name: 2}))
        return
    assert name in message
