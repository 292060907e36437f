"""Dask arrays, against the float64 oracle on the whole array."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle

import primdispatch as pdx
from primdispatch.api import functions
from primdispatch.desc.conv import PADDING_MODES

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
pdx_dask = pytest.importorskip("primdispatch.dask")
pytestmark = pytest.mark.dask


def whole_numbers(*shape, dtype="float32"):
    """Small enough that every sum is exact."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def computed(array):
    """Each block must have the shape and type that the array declares."""
    blocks = dask.get(dict(array.dask), list(dask.core.flatten(array.__dask_keys__())))
    for index, block in zip(np.ndindex(array.numblocks), blocks, strict=True):
        assert block.shape == tuple(c[i] for c, i in zip(array.chunks, index, strict=True))
        assert block.dtype == array.dtype
    return array.compute(scheduler="synchronous")


@st.composite
def chunkings(draw, size):
    cuts = sorted(draw(st.lists(st.integers(0, size), max_size=3)))
    return tuple(np.diff([0, *cuts, size]).tolist())


@st.composite
def axes(draw):
    size, taps = draw(st.integers(1, 12)), draw(st.integers(1, 4))
    stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    before, after = draw(st.integers(-4, 14)), draw(st.integers(-4, 14))
    after = max(after, (taps - 1) * dilation + 1 - size - before)
    return size, taps, stride, dilation, (before, after)


@pytest.mark.parametrize("mode", PADDING_MODES)
@settings(max_examples=12)
@given(data=st.data(), geometry=st.lists(axes(), min_size=1, max_size=2), last=st.booleans())
def test_any_geometry_on_any_chunks(mode, data, geometry, last):
    size, kernel, stride, dilation, padding = zip(*geometry, strict=True)
    x, w, b = whole_numbers(2, 4, *size), whole_numbers(6, 2, *kernel), whole_numbers(6)
    window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": 2}
    expected = oracle.conv(x, w, b, mode=mode, **window)
    if last:
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    src = da.from_array(x, [data.draw(chunkings(n)) for n in x.shape])
    layout = "channels_last" if last else None
    y = pdx_dask.conv(src, w, b, padding_mode=mode, layout=layout, impl="reference", **window)
    np.testing.assert_array_equal(computed(y), expected)


@pytest.mark.parametrize(
    ("padding", "stride", "chunks"),
    [
        ("same", 1, (10, 10, 7)),
        ("valid", 1, (10, 10, 5)),
        (4, 1, (10, 10, 10, 3)),
        (1, 3, (4, 4, 1)),
    ],
)
def test_regular_chunks_stay_regular(padding, stride, chunks):
    src = da.ones((3, 2, 27), chunks=(2, 1, 10))
    y = pdx_dask.conv(src, np.ones((5, 2, 3)), padding=padding, stride=stride)
    assert y.chunks == ((2, 1), (5,), chunks)


def test_a_block_reads_only_its_neighbours():
    read = set()

    def source(block, block_id=None):
        read.add(block_id[-1])
        return block

    src = da.ones((1, 1, 100), chunks=10).map_blocks(source, meta=np.empty((0, 0, 0)))
    y = pdx_dask.conv(src, np.ones((1, 1, 3)), padding=1, padding_mode="circular")
    assert not read
    assert (computed(y[..., :10]) == 3).all()
    assert read == {9, 0, 1}


def test_operands_without_a_batch():
    x, w = whole_numbers(2, 9, 8), whole_numbers(3, 2, 3, 3)
    residual, gain = whole_numbers(3, 7, 6), whole_numbers(3, 1, 1)
    y = pdx_dask.conv(
        da.from_array(x, 4),
        w,
        post_ops=[pdx.Binary("add", residual.shape), "relu", pdx.Binary("mul")],
        operands=[da.from_array(residual, 2), gain],
    )
    expected = np.maximum(oracle.conv(x[None], w)[0] + residual, 0) * gain
    np.testing.assert_allclose(computed(y), expected, atol=1e-3)


def test_layers_follow_each_other_on_a_source_that_was_worked_on():
    x, w = whole_numbers(2, 12, 11), whole_numbers(2, 2, 3, 3)
    src = (da.from_array(x, 5) * 2).rechunk(4)[:, 1:]
    first = pdx_dask.conv(src, w, padding=1)
    residual = {"post_ops": [pdx.Binary("add")], "operands": [first]}
    second = pdx_dask.conv(first.persist() - 1, w, padding=1, **residual)
    expected = oracle.conv(2 * x[None, :, 1:], w, padding=[(1, 1)] * 2)
    expected += oracle.conv(expected - 1, w, padding=[(1, 1)] * 2)
    np.testing.assert_allclose(computed(second + 1), expected[0] + 1, atol=0.1)


def test_a_source_that_reads_under_a_lock(tmp_path):
    zarr, x = pytest.importorskip("zarr"), whole_numbers(1, 1, 9)
    zarr.save_array(tmp_path / "x.zarr", x)
    src = da.from_array(zarr.open_array(tmp_path / "x.zarr"), 4, lock=True)
    w = np.ones((1, 1, 3))
    np.testing.assert_array_equal(computed(pdx_dask.conv(src, w)), oracle.conv(x, w))


def test_padding_stands_for_the_zero_point():
    x, w = whole_numbers(1, 2, 9, 8, dtype="uint8"), whole_numbers(3, 2, 3, 3, dtype="int8")
    points = np.array([1, -2, 3])
    y = pdx_dask.conv(
        da.from_array(x, 4), w, padding=2, src_zero_point=200, weights_zero_point=points
    )
    expected = oracle.conv(x - 200.0, w - points.reshape(3, 1, 1, 1), padding=[(2, 2)] * 2)
    np.testing.assert_array_equal(computed(y), expected.astype("int32"), strict=True)


def test_an_empty_batch():
    y = pdx_dask.conv(da.ones((0, 1, 10), chunks=5), np.ones((3, 1, 2)))
    assert y.compute().shape == (0, 3, 9)


def test_the_weights_are_copied_and_name_the_result():
    src, w = da.ones((1, 1, 8), chunks=4), np.ones((1, 1, 3))
    first = pdx_dask.conv(src, w)
    assert pdx_dask.conv(src, w).name == first.name
    w *= 2
    results = da.compute(first, pdx_dask.conv(src, w), pdx_dask.conv(src, w, padding=1))
    assert [y[0, 0, 0] for y in results] == [3, 6, 4]


@pytest.mark.parametrize(("given_threads", "used"), [(None, 1), (3, 3)])
def test_each_task_takes_one_thread_unless_told(monkeypatch, given_threads, used):
    conv, seen = functions.conv, []

    def watched(*args, **keywords):
        seen.append(keywords["threads"])
        return conv(*args, **keywords)

    monkeypatch.setattr(functions, "conv", watched)
    pdx_dask.conv(da.ones((1, 1, 8), chunks=4), np.ones((1, 1, 3)), threads=given_threads).compute()
    assert seen == [used, used]


@pytest.mark.parametrize(
    ("change", "keywords", "named"),
    [
        (None, {"stride": 0}, "stride"),
        (None, {"groups": 2}, "groups"),
        (None, {"strides": 1}, "strides"),
        (None, {"out": np.ones(3)}, "out"),
        (None, {"post_ops": [pdx.Sum()]}, "Sum"),
        (None, {"post_ops": [pdx.Binary("add")], "operands": [np.ones(5)]}, "operands"),
        (lambda x: x.astype(complex), {}, "real"),
        (lambda x: x.map_blocks(np.ma.masked_less, 0), {}, "masked"),
        (lambda x: x.map_blocks(abs, chunks=((np.nan,), 1, 4)), {}, "compute_chunk_sizes"),
    ],
)
def test_bad_arguments_are_refused_before_any_task(change, keywords, named):
    src = da.ones((2, 1, 8), chunks=4)
    with pytest.raises(pdx.InvalidArguments, match=named):
        pdx_dask.conv(change(src) if change else src, np.ones((1, 1, 3)), **keywords)


def test_a_volume_on_two_processes_to_zarr(tmp_path):
    distributed, zarr = pytest.importorskip("distributed"), pytest.importorskip("zarr")
    x, w = whole_numbers(1, 2, 20, 21, 22), whole_numbers(3, 2, 3, 3, 3)
    window = {"stride": (1, 2, 1), "dilation": (2, 1, 1), "padding": ((2, 2), (1, 0), (3, 1))}
    y = pdx_dask.conv(da.from_array(x, 12), w, padding_mode="reflect", **window)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        if hasattr(y, "to_zarr"):
            y.to_zarr(tmp_path / "result.zarr")
        else:  # query planning has none yet
            zarr.save_array(tmp_path / "result.zarr", y.compute())
        plan = pdx.plan_conv(x, w, padding_mode="reflect", threads=1, **window)
        np.testing.assert_array_equal(client.submit(plan, x).result(), plan(x))
    result = zarr.open_array(tmp_path / "result.zarr")[...]
    np.testing.assert_allclose(result, oracle.conv(x, w, mode="reflect", **window), atol=1e-3)
    np.testing.assert_allclose(result, pdx.conv(x, w, padding_mode="reflect", **window), atol=1e-3)


def test_all_of_this_holds_under_query_planning():
    """Dask reads the setting once, when its arrays are first imported."""
    if not hasattr(da, "array_expr_enabled"):
        pytest.skip("this Dask has no query planning for arrays")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not under_query_planning"],
        env=os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
