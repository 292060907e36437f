"""`conv_transpose`: its arguments, and the windows that only it has."""

import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, entries, normal, typical
from support.operations import Transposed

import primdispatch as pdx

X, W, B = normal(2, 4, 5, 6), normal(6, 2, 3, 2) / 3, normal(6)
IOHW = oracle.swap_channels(W, 2)
GENERAL = entries("subpixel", "col2im_gemm", "reference", "direct", of=Transposed)


@pytest.mark.parametrize("entry", GENERAL + entries("tensor_core", of=Transposed))
@pytest.mark.parametrize(
    "case",
    [
        Transposed(36, 4, (5, 9), stride=(3, 3)),
        Transposed(5, 7, (4, 5), (1, 2), stride=(3, 4), output_padding=(2, 3)),
        Transposed(5, 7, (9,), stride=(2,), dilation=(2,), padding=((1, 2),)),
        Transposed(5, 7, (9,), stride=(2,), dilation=(3,), output_padding=(2,)),
        Transposed(5, 7, (9,), stride=(2,), padding=((-3, -4),)),
        Transposed(5, 7, (9,), stride=(2,), padding=((11, 7),)),
        Transposed(5, 7, (2,), stride=(2,), padding=((9, -7),)),
    ],
    ids=[
        "kernel equal to stride",
        "gaps between the kernels",
        "phases without taps",
        "output padding beyond the stride",
        "negative padding",
        "one output left",
        "only the bias left",
    ],
)
def test_special_windows(engine, entry, case):
    case.but(post_ops=("sum",)).check(impl=entry)


@pytest.mark.parametrize("entry", entries(of=Transposed))
def test_phases_with_fewer_taps_do_not_spread_a_nan(engine, entry):
    """Kernel 3 at stride 2 has phases of 2 taps and of 1, and a filler zero would meet the NaN."""
    case = typical(entry, size=(8, 9), of=Transposed)
    x, w, b = case.data()
    x[0, :, 4, 4] = np.nan
    assert np.isnan(case.check((x, w, b), impl=entry)).sum() == 9 * len(w)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [
        (3, 2, 1, (0, 1)),
        (4, 2, 1, (1, 1)),
        (3, 1, 2, (2, 2)),
        (2, 2, 1, (0, 0)),
        (1, 3, 1, (0, -2)),
    ],
)
def test_same_padding_multiplies_the_size_by_the_stride(kernel, stride, dilation, padding):
    x, w = normal(1, 2, 5), normal(2, 2, kernel)
    window = {"stride": (stride,), "dilation": (dilation,)}
    y = pdx.conv_transpose(x, w, padding="same", weights_layout="oiw", **window)
    assert y.shape == (1, 2, 5 * stride)
    assert_close(y, oracle.conv_transpose(x, w, padding=(padding,), **window))


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        (None, IOHW),
        ("iohw", IOHW),
        ("oihw", W),
        ("ohwi", W.transpose(0, 2, 3, 1)),
        ("hwio", W.transpose(2, 3, 1, 0)),
    ],
)
def test_weights_layouts_with_groups(layout, weights):
    y = pdx.conv_transpose(X, weights, B, stride=2, groups=2, weights_layout=layout)
    assert_close(y, oracle.conv_transpose(X, W, B, stride=(2, 2), groups=2))


def test_a_plan_serves_other_shapes_with_or_without_a_batch():
    plan = pdx.plan_conv_transpose(X, IOHW, B, stride=2, groups=2, output_padding=1)
    window = {"stride": (2, 2), "groups": 2, "output_padding": (1, 1)}
    assert plan.out_shape == (2, 6, 12, 13)
    for x in (X, normal(1, 4, 1, 1), normal(3, 4, 9, 2)):
        expected = oracle.conv_transpose(x, W, B, **window)
        assert_close(plan.for_shape(x.shape)(x), expected)
        assert_close(plan.for_shape(x.shape[1:])(x[0]), expected[0])


@pytest.mark.parametrize("entry", GENERAL)
def test_out_may_overlap_the_source(engine, entry):
    case = typical(entry, of=Transposed)
    x, w, b = case.data()
    expected = np.moveaxis(oracle.conv_transpose(x, w, b, **case.window), 1, -1)
    out = np.zeros(expected.shape, "float32")
    src = out.ravel()[: x.size].reshape(1, *case.size, -1)
    src[...] = np.moveaxis(x, 1, -1)
    layouts = {"layout": "nhwc", "weights_layout": "oihw"}
    pdx.plan_conv_transpose(src, w, b, impl=entry, **layouts, **case.window)(src, out)
    assert_close(out, expected)


def test_tensors_and_every_output_padding_of_pytorch():
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(a) for a in (X, IOHW, B)]
    for more in np.ndindex(3, 4):
        options = {"stride": (3, 2), "dilation": (1, 4), "padding": (2, 1), "groups": 2}
        ours = pdx.conv_transpose(*tensors, output_padding=more, **options)
        theirs = torch.conv_transpose2d(*tensors, output_padding=more, **options)
        assert isinstance(ours, torch.Tensor)
        assert_close(ours, theirs.double().numpy())


@pytest.mark.parametrize("entry", entries("subpixel", of=Transposed))
@pytest.mark.parametrize(
    ("oc", "groups", "stride", "taps", "changes"),
    [
        (4, 1, 3, 3, {"post_ops": (("mul", "channel"), "sum")}),
        (3, 1, 4, 8, {"padding": ((2, 1), (3, 2)), "post_ops": ("silu",), "dtype": "float16"}),
        (1, 1, 4, 4, {"padding": ((1, 1), (1, 1)), "dtype": "uint8", "scales": "channel"}),
        (3, 2, 2, 2, {"views": ("pitched", "dense", "pitched")}),
        (16, 1, 2, 2, {"views": ("pitched", "dense", "pitched"), "post_ops": (("add", "full"),)}),
    ],
)
def test_phases_that_share_vectors_or_lie_in_a_wider_array(
    entry, oc, groups, stride, taps, changes
):
    case = Transposed(7, oc, (5, 19), (taps, taps), groups, 2, (stride, stride), **changes)
    case.check(impl=entry, threads=3)
