"""The oracle itself, against PyTorch and SciPy."""

import numpy as np
import oracle
import pytest
from cases import normal
from scipy import ndimage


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
def test_single_outputs_equal_the_whole(rank):
    x, w = normal(2, 6, *(7, 8, 9)[:rank]), normal(4, 3, *(2, 3, 2)[:rank])
    window = {
        "stride": (2, 1, 3)[:rank],
        "dilation": (2, 1, 2)[:rank],
        "padding": ((3, -1), (-1, 2), (1, 1))[:rank],
        "groups": 2,
    }
    whole = np.moveaxis(oracle.conv(x, w, **window), 1, -1)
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
    theirs = getattr(torch.nn.functional, name.removesuffix("_tanh"))(torch.tensor(x), **options)
    np.testing.assert_allclose(oracle.post_op(name, x), theirs, atol=1e-12)
