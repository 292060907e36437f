"""Problems that run in several bands, and plans that replay their calls."""

import numpy as np
import pytest
from support import oracle
from support.cases import Case, assert_close, entries, entries_of, normal, reasons, typical
from support.operations import Product, Transposed, WeightsGradient

import primdispatch as pdx
from primdispatch.backends.numpy import buffers

_CANARY = 0xA5


@pytest.fixture
def exact_scratch(monkeypatch, request):
    """Lends just the bytes that are asked for, and checks those behind them afterwards."""
    tails = []

    def borrow(nbytes):
        buffer = buffers.aligned_empty((nbytes + (1 << 20),), np.dtype(np.uint8))
        buffer[...] = _CANARY
        tails.append(buffer[nbytes:])
        return buffer[:nbytes]

    monkeypatch.setattr(buffers.SHARED, "borrow", borrow)
    monkeypatch.setattr(buffers.SHARED, "give_back", lambda buffer: None)
    yield
    assert tails or request.node.callspec.params["entry"] == "pointwise:numpy"  # it needs none
    assert all((tail == _CANARY).all() for tail in tails)


@pytest.mark.parametrize("entry", entries())
@pytest.mark.usefixtures("exact_scratch")
def test_a_smaller_last_band_stays_within_the_scratch(entry):
    case = typical(entry, size=(53, 37)).but(channels_last=False, mode="reflect")
    for max_scratch in (400_000, 520_000, 700_000):
        case.check(impl=entry, max_scratch=max_scratch, threads=1)


@pytest.mark.shapes
@pytest.mark.usefixtures("exact_scratch")
@pytest.mark.parametrize(("of", "entry"), entries_of(Transposed, Product, WeightsGradient))
def test_little_scratch_gives_the_same_result_or_a_refusal(of, entry):
    case = typical(entry, size=(23, 19), of=of).but(views=("stepped",) * 3)
    case.check(impl=entry, max_scratch=400_000, threads=1)
    for max_scratch in (60_000, 9_000):
        try:
            case.check(impl=entry, max_scratch=max_scratch, threads=1)
        except pdx.Unimplemented as error:
            found = reasons(error.report, entry)
        else:
            continue
        assert "scratch" in found


@pytest.mark.shapes
@pytest.mark.parametrize("entry", entries("depthwise", "indirect_gemm", "im2col_gemm"))
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
@pytest.mark.usefixtures("exact_scratch")
def test_narrow_types_in_several_bands(entry, dtype):
    case = typical(entry, size=(53, 37)).but(dtype=dtype, channels_last=False)
    case.but(zero_points="data").check(impl=entry, max_scratch=100_000, threads=1)


@pytest.mark.parametrize("entry", entries())
@pytest.mark.parametrize("channels_last", [True, False])
def test_a_plan_gives_each_new_array_its_own_result(entry, channels_last):
    case = typical(entry, channels=64, size=(22, 19))
    x, w, b = case.data()
    window = {"padding": case.padding, "groups": case.groups}

    def stored(logical):
        return np.moveaxis(logical, 1, -1).copy() if channels_last else logical

    layout = "nhwc" if channels_last else "nchw"
    plan = pdx.plan_conv(stored(x), w, b, layout=layout, post_ops="relu", impl=entry, **window)
    sources = [normal(*x.shape, seed=seed) for seed in range(3)]
    buffers.SHARED.give_back(buffers.SHARED.borrow(30 << 20))
    results = [plan(stored(sources[0]))]
    buffers.SHARED.borrow(0)  # later calls get another, shorter buffer
    results += [plan(stored(source)) for source in sources[1:]]
    for source, result in zip(sources, results, strict=True):
        assert_close(result, stored(np.maximum(oracle.conv(source, w, b, **window), 0)))


@pytest.mark.parametrize("entry", entries("planar"))
@pytest.mark.parametrize("channels", [2, 3, 4, 7])
@pytest.mark.parametrize("kernel", [(1, 1), (2, 3)])
def test_planar_on_few_interleaved_channels(entry, channels, kernel):
    post_ops = (("mul", "channel"),)
    Case(1, 1, (9, 37), kernel, groups=channels, post_ops=post_ops).check(impl=entry)
    Case(channels, 3, (9, 37), kernel, post_ops=post_ops).check(impl=entry)
