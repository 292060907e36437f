"""What `primdispatch.signal` does beyond SciPy's tests: other types, many axes, and NaN."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.signal
from support.filters import Call, values

import primdispatch as pdx
from primdispatch import signal

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["?", "e", "i1", "i4", "i8", "u8", "g", "G"])
def test_other_types_give_what_numpy_gives(dtype):
    a, b = (RNG.integers(0, 3 if dtype in "?e" else 2**40, n).astype(dtype) for n in (700, 300))
    got, expected = signal.convolve(a, b), np.convolve(a, b)
    assert got.dtype == expected.dtype
    if dtype in "gG":
        np.testing.assert_allclose(got, expected, rtol=300 * np.finfo(dtype).eps)
    else:
        np.testing.assert_array_equal(got, expected)


def test_objects_go_to_the_reference():
    a = np.array([[Fraction(n, m) for n in range(1, 9)] for m in range(1, 7)])[:, ::-1]
    with pdx.filtering() as reports:
        got = signal.convolve(a, [[1, 2], [3, 4]], "valid")
    assert reports[0].chosen == "reference:numpy"
    assert got.tolist() == (a[1:, 1:] + 2 * a[1:, :-1] + 3 * a[:-1, 1:] + 4 * a[:-1, :-1]).tolist()


@pytest.mark.parametrize("impl", [None, "fft"])
@pytest.mark.parametrize("spoilt", [(0,), (1,), (0, 1)])
def test_a_nan_in_either_array_reaches_only_its_own_products(impl, spoilt):
    arrays = [values(RNG, (n,), "f8") for n in (400, 150)]
    for index in spoilt:
        arrays[index][60] = np.nan
    with pdx.filtering(impl=impl):
        np.testing.assert_allclose(signal.convolve(*arrays), np.convolve(*arrays), atol=1e-12)


@pytest.mark.parametrize("impl", ["dense", "fft"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    ("first", "second", "axes"),
    [
        ((5, 6, 4, 7, 5), (2, 3, 2, 3, 2), None),
        ((3, 20, 30), (3, 6, 7), (1, 2)),
        ((20, 3, 30), (6, 3, 7), (0, 2)),
        ((1, 20, 30), (4, 6, 7), (1, 2)),
        ((3, 2, 20, 30), (3, 1, 6, 7), (2, 3)),
    ],
)
def test_many_axes_and_banks_of_kernels(impl, mode, first, second, axes):
    arrays = (values(RNG, first, "f8"), values(RNG, second, "f8"))
    Call("signal", "fftconvolve", arrays, {"mode": mode, "axes": axes}, 100).check(impl=impl)


def test_correlate2d_conjugates_the_second_array_also_if_it_is_the_larger():
    a, b = values(RNG, (3, 4), "c16"), values(RNG, (6, 7), "c16")
    expected = scipy.signal.correlate(a, b, "valid")
    np.testing.assert_allclose(signal.correlate2d(a, b, "valid"), expected)


def test_a_background_is_taken_off_unsigned_samples_without_wrapping():
    x = values(RNG, (200,), "u1")
    expected = scipy.signal.resample_poly(x.astype(float), 2, 3, padtype="maximum")
    np.testing.assert_allclose(signal.resample_poly(x, 2, 3, padtype="maximum"), expected)


@pytest.mark.parametrize(("up", "down"), [(147, 160), (1, 300), (4801, 4800)])
def test_long_filters_on_stereo_sound(up, down):
    Call("signal", "resample_poly", (values(RNG, (30_000, 2), "f4"), up, down), {}, 4).check()


def test_empty_arrays():
    assert signal.upfirdn([1, 2, 3], np.zeros((2, 0))).tolist() == [[0, 0]] * 2
    assert signal.convolve2d(np.ones((2, 3)), np.zeros((0, 3)), "same").tolist() == [[0] * 3] * 2
    with pytest.raises(ValueError, match="cannot be empty"):
        signal.convolve([], [1])
