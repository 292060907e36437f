"""Generated code with f64 lanes."""

import numpy as np
import pytest
from support.cases import algorithm_of, check_drawn, entries_of, reasons, takes_f64, typical
from support.geometry import problems
from support.layers import assert_same, normal
from support.operations import Case, Product
from support.promises import KINDS, check_promises, hard_data

import primdispatch as pdx

pytestmark = pytest.mark.parametrize(
    ("of", "entry"),
    [
        each
        for each in entries_of(Case, Product, without=("direct", "tensor_core"))
        if each.values[1].endswith(("avx512", "avx2", "neon")) and takes_f64(each.values[1])
    ],
)


def test_drawn_geometry(of, entry):
    check_drawn(entry, problems(algorithm_of(entry), ("float64",), of), generated=6, others=0)


def test_the_promises_hold(of, entry):
    case = typical(entry, 19, of=of).but(dtype="float64")
    for kind in KINDS:
        check_promises(case, *hard_data(case, kind), impl=entry)


def call(of, entry, x, w, **attr):
    """The product of (rows, 1) by (1, columns), as a matrix product or a convolution."""
    if of is Product:
        return pdx.matmul(x, w, impl=entry, **attr)
    return pdx.conv(x.T, w.T[:, :, None], impl=entry, **attr).T


def test_weights_and_parameters_keep_all_their_bits(of, entry):
    x, w = normal(3, 1, dtype="float64"), normal(1, 21, dtype="float64") * 1e-100
    y = call(of, entry, x, w, post_ops=[pdx.Eltwise("linear", 1e200 / 3, 0)])
    assert_same(y, x * w * (1e200 / 3))


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integer_results_are_rounded_once_and_saturate(of, entry, dtype):
    w = np.array([[2.5 + 1e-12, 2.5, 3.5 - 1e-12, -1e30, 1e30, np.nan, 2**31 - 1.25]])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    y = call(of, entry, np.ones((1, 1)), w, dst_dtype=dtype)
    assert y.tolist() == [[3, 2, 3, low, high, 0, high]]


def test_a_narrow_source_is_summed_in_f64_for_such_a_result(of, entry):
    x, w = normal(3, 1), normal(1, 21, dtype="float64")
    assert_same(call(of, entry, x, w, dst_dtype="f64"), x * w)


@pytest.mark.parametrize(
    "attr", [{"post_ops": ["gelu"]}, {"dst_dtype": "f16"}, {"dst_dtype": "s64"}]
)
def test_what_it_lacks_is_refused(of, entry, attr):
    with pytest.raises(pdx.Unimplemented) as refused:
        call(of, entry, np.ones((1, 1)), np.ones((1, 2)), **attr)
    assert "executor_dtype" in reasons(refused.value.report, entry)
