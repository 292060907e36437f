"""Filters of Dask's and xarray's arrays."""

import numpy as np
import pytest
from support import filters

import primdispatch as pdx
from primdispatch import ndimage, signal

da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.dask
X = filters.values(np.random.default_rng(0), (30, 40), "f8")


def computed(lazy):
    """Each block must have the shape and type that the array declares."""

    def checked(block, block_info):
        assert (block.shape, block.dtype) == (block_info[None]["chunk-shape"], lazy.dtype)
        return block

    return lazy.map_blocks(checked, meta=lazy._meta).compute(scheduler="synchronous")


@pytest.mark.parametrize(
    "family", [*dict.fromkeys(filters.FAMILIES["reference"]), filters.derivatives]
)
def test_drawn_calls_on_chunks_agree_with_scipy_on_the_whole(family):
    rng = np.random.default_rng(0)
    for _ in range(12):
        call = family(rng, rng.choice(["f8", "c16", "i2"]), 1000)
        arguments, at = list(call.arguments), 1 if call.name == "upfirdn" else 0
        shape = arguments[at].shape
        cuts = (np.unique([0, n, *rng.integers(n, size=2 if len(shape) < 3 else 1)]) for n in shape)
        arguments[at] = da.from_array(arguments[at], [tuple(np.diff(c).tolist()) for c in cuts])
        with pdx.filtering(max_isa="numpy") as reports:
            lazy = call.on("primdispatch", *arguments)
            assert not reports
        call.compare(computed(lazy))


def test_chunks_are_kept_and_run_with_the_options_of_the_call():
    x = da.from_array(X, (10, 16))
    with pdx.filtering(impl="reference"):
        lazy = ndimage.gaussian_filter(x, 1, output="float32")
    with pdx.filtering() as reports:
        assert computed(lazy).dtype == "float32"
    assert lazy.chunks == x.chunks
    assert [(r.chosen, r.attr.threads) for r in reports] == [("reference:numpy", 1)] * 9


def test_filters_that_differ_only_in_their_weights_get_their_own_keys():
    x = da.from_array(X, 20)
    one, two = da.compute(*(ndimage.correlate1d(x, [n, n]) for n in (1, 2)), scheduler="threads")
    np.testing.assert_array_equal(2 * one, two)


def test_masks_travel_with_the_halos():
    x = np.ma.masked_greater(X, -0.5)
    got = computed(ndimage.uniform_filter(da.from_array(x, 7), nan_policy="omit"))
    expected = ndimage.uniform_filter(x, nan_policy="omit")
    assert expected.mask.any()
    np.testing.assert_allclose(got.filled(9), expected.filled(9))


def test_what_cannot_be_lazy_is_refused():
    x = da.from_array(X, 10)
    with pytest.raises(ValueError, match="not written in place"):
        ndimage.sobel(x, output=np.empty_like(X))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ndimage.sobel(x[x[:, 0] > 0])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_labels_stay_where_the_shape_does(is_lazy):
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(X, {"t": np.arange(30)}, ("t", "x"), "level", {"units": "m"})
    x = x.chunk(t=10) if is_lazy else x
    for call in (
        lambda a: ndimage.gaussian_filter(a, 2),
        lambda a: signal.convolve(a, X[:3, :3], "same"),
    ):
        got = call(x)
        assert (got.chunks, got.name, got.attrs) == (x.chunks, "level", {"units": "m"})
        xr.testing.assert_allclose(got, x.copy(data=call(X)))
    assert not isinstance(signal.resample_poly(x, 1, 2), xr.DataArray)
