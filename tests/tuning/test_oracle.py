"""The oracle itself, against PyTorch and SciPy."""

import numpy as np
import pytest
from scipy import ndimage
from support import oracle
from support.layers import full_range, normal


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("zeros", "constant"),
        ("reflect", "mirror"),
        ("symmetric", "reflect"),
        ("replicate", "nearest"),
        ("circular", "wrap"),
    ],
)
def test_padding_modes_are_ndimages(ours, theirs):
    x, w = normal(6, 7, dtype="float64"), normal(3, 5, dtype="float64")
    y = oracle.conv(x[None, None], w[None, None], padding=((1, 1), (2, 2)), mode=ours)
    np.testing.assert_allclose(y[0, 0], ndimage.correlate(x, w, mode=theirs), atol=1e-12)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_single_outputs_equal_the_whole(rank, transposed):
    x, w = normal(2, 6, *(7, 8, 9)[:rank]), normal(4, 3, *(2, 3, 2)[:rank])
    window = {
        "stride": (2, 1, 3)[:rank],
        "dilation": (2, 1, 2)[:rank],
        "padding": ((3, -1), (-1, 2), (1, 1))[:rank],
        "groups": 2,
    }
    whole = np.moveaxis(
        (oracle.conv_transpose if transposed else oracle.conv)(x, w, **window), 1, -1
    )
    window["transposed_to"] = whole.shape[1:-1] if transposed else None
    single = oracle.conv_at(list(np.ndindex(whole.shape[:-1])), x, w, **window)
    np.testing.assert_allclose(single, whole.reshape(-1, 4), atol=1e-12)


def test_windows_and_groups_are_pytorchs():
    torch = pytest.importorskip("torch")
    x, w, b = (normal(*shape, dtype="float64") for shape in [(2, 6, 9, 11), (4, 3, 3, 2), (4,)])
    padded = torch.nn.functional.pad(torch.tensor(x), (-1, 2, 3, 0))
    theirs = torch.conv2d(padded, torch.tensor(w), torch.tensor(b), (2, 1), 0, (1, 3), 2)
    ours = oracle.conv(x, w, b, stride=(2, 1), dilation=(1, 3), padding=((3, 0), (-1, 2)), groups=2)
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("name", sorted(oracle.ELTWISE.keys() - {"clip", "linear"}))
def test_activations_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    x = np.linspace(-9, 9, 181)
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    function = getattr(torch.nn.functional, name.removesuffix("_tanh"), None)
    theirs = (function or getattr(torch, name))(torch.tensor(x), **options)
    with np.errstate(invalid="ignore", divide="ignore"):
        np.testing.assert_allclose(oracle.post_op(name, x), theirs, atol=1e-12)


WINDOWS = [
    {"stride": (3,), "dilation": (2,), "padding": ((4, -2),), "groups": 1},
    {"stride": (2, 1), "dilation": (1, 3), "padding": ((3, 0), (-1, 2)), "groups": 2},
    {"stride": (2, 4, 1), "dilation": (2, 1, 1), "padding": ((1, 1), (0, 2), (1, 0)), "groups": 3},
]


def tensors(window):
    rank, groups = len(window["stride"]), window["groups"]
    shapes = [(2, 6, *(7, 9, 5)[:rank]), (12, 6 // groups, *(3, 2, 4)[:rank]), (12,)]
    return [normal(*shape, dtype="float64") for shape in shapes]


def torch_padding(window, sign=1):
    return [sign * side for sides in reversed(window["padding"]) for side in sides]


@pytest.mark.parametrize("window", WINDOWS)
def test_transposed_convolution_is_pytorchs(window):
    torch = pytest.importorskip("torch")
    (x, w, b), (stride, dilation, _, groups) = tensors(window), window.values()
    function = getattr(torch, f"conv_transpose{len(stride)}d")
    arrays = [torch.tensor(a) for a in (x, oracle.swap_channels(w, groups), b)]

    whole = function(*arrays[:2], None, stride, 0, 0, groups, dilation)
    trimmed = torch.nn.functional.pad(whole, torch_padding(window, -1))
    np.testing.assert_allclose(oracle.conv_transpose(x, w, **window), trimmed, atol=1e-12)

    more = [max(steps) - 1 for steps in zip(stride, dilation, strict=True)]
    even = window | {"padding": ((1, 1),) * len(stride), "output_padding": more}
    theirs = function(*arrays, stride, 1, more, groups, dilation)
    np.testing.assert_allclose(oracle.conv_transpose(x, w, b, **even), theirs, atol=1e-12)


@pytest.mark.parametrize("window", WINDOWS)
def test_gradients_are_pytorchs(window):
    torch = pytest.importorskip("torch")
    (x, w, b), (stride, dilation, _, groups) = tensors(window), window.values()
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, w, b)]
    padded = torch.nn.functional.pad(leaves[0], torch_padding(window))
    y = getattr(torch, f"conv{len(stride)}d")(padded, *leaves[1:], stride, 0, dilation, groups)
    dy = normal(*y.shape, dtype="float64")
    ours = (
        oracle.conv_backward_data(dy, w, x.shape, **window),
        *oracle.conv_backward_weights(x, dy, w.shape, **window),
    )
    for mine, theirs in zip(ours, torch.autograd.grad(y, leaves, torch.tensor(dy)), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-12)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((4, 0), (0, 3)),
    ],
)
def test_matmul_is_numpys_on_whole_numbers(left, right):
    a, b = full_range(*left, dtype="uint8"), full_range(*right, seed=1)
    expected = a.astype("int64") @ b.astype("int64")
    np.testing.assert_array_equal(oracle.matmul(a, b), expected.astype(float), strict=True)


def test_integer_sums_are_exact_past_24_bits():
    x, w = np.full((1, 30_001, 1), 255, "uint8"), np.full((1, 30_001, 1), 255, "uint8")
    assert oracle.conv(x, w).item() == oracle.conv_transpose(x, w).item() == 30_001 * 255**2


@pytest.mark.filterwarnings("ignore:.*quantize_per")
def test_requantisation_is_pytorchs():
    """With scales that are powers of two, so that the order of the steps plays no part."""
    torch = pytest.importorskip("torch")
    sums = np.arange(-3000, 3000)
    ours = oracle.requantise(oracle.dequantise(sums, 0.5, 0.125, 1), "uint8", 0.5, 100)
    theirs = torch.quantize_per_tensor(torch.tensor(sums / 16 + 1).float(), 0.5, 100, torch.quint8)
    np.testing.assert_array_equal(ours, theirs.int_repr())


def test_requantisation_rounds_each_step_to_f32():
    assert oracle.dequantise(2**24 + 1, bias=1) == 2**24
    sums, a, b = np.arange(1000), np.float32(0.1), np.float32(0.3)
    assert oracle.dequantise(sums, a, b).tolist() == [np.float32(n) * a * b for n in range(1000)]
    assert oracle.requantise(np.float32([3e9, -3e9]), "int32").tolist() == [2**31 - 1, -(2**31)]
    for name in oracle.ELTWISE:
        x = normal(100) * 4
        np.testing.assert_allclose(oracle.post_op_f32(name, x), oracle.post_op(name, x), atol=1e-6)
