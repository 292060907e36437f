"""Networks on CUDA arrays: streams, graphs and threads. These need a card."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gpu_networks import IMAGES, SLICES, TOKENS
from support.layers import assert_close, normal

import primdispatch as pdx

pytestmark = pytest.mark.cuda


@pytest.fixture
def sources(torch):
    return [torch.from_numpy(IMAGES.source(seed)).cuda() for seed in range(8)]


def assert_right(result, source, network=IMAGES):
    network.assert_right(result.cpu().numpy(), source.cpu().numpy())


def test_each_library_gets_its_own_kind_back(cupy, torch, sources):
    x = sources[0]
    net = pdx.plan(IMAGES.function, x)
    assert_right(expected := net(x), x)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    others = [(cupy.from_dlpack(x), cupy.ndarray), (Foreign(), cupy.ndarray)]
    for given, kind in [*others, (x.cpu().numpy(), np.ndarray), (x.cpu(), torch.Tensor)]:
        assert type(y := net(given)) is kind
        assert torch.equal(torch.from_dlpack(y).cuda(), expected)


def test_constants_and_some_arguments_may_be_on_either_side(torch):
    x, y, w = normal(9, 16), normal(9, 16, seed=1), normal(16, 16)
    there = torch.from_numpy(w).cuda()
    net = pdx.plan(lambda a, b: pdx.matmul(a, there) + b, x, torch.from_numpy(y).cuda())
    there.zero_()
    assert_close(net(x, torch.from_numpy(y).cuda()).cpu().numpy(), x.astype(float) @ w + y)


def test_a_source_may_start_anywhere(torch, sources):
    net, x = pdx.plan(IMAGES.function, sources[0]), sources[1]
    shifted = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    assert_right(net(shifted), x)


def test_arrays_in_the_wrong_place_are_refused(sources):
    x = sources[0]
    with pytest.raises(pdx.InvalidArguments, match="is on cuda:0"):
        pdx.plan(np.exp, x, engine="cpu")
    with pytest.raises(pdx.InvalidArguments, match="CPU"):
        pdx.plan(np.exp, x.cpu())(x)
    with pytest.raises(pdx.InvalidArguments, match="gradient"):
        pdx.plan(np.exp, x)(x.clone().requires_grad_())


def test_a_call_is_one_graph_on_the_callers_stream_and_results_stay(torch, sources, monkeypatch):
    from primdispatch.backends.gpu.cuda_driver import Function

    net, x, stream = pdx.plan(IMAGES.function, sources[0]), sources[0].clone(), torch.cuda.Stream()
    monkeypatch.delattr(Function, "launch")
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        for _ in range(2):  # the first round fills the allocator, which may wait
            torch.cuda._sleep(10**9)
            results = [net(each) for each in sources] + [net(x.copy_(each)) for each in sources]
        assert not stream.query()
        for result, source in zip(results, sources * 2, strict=True):
            assert_right(result, source)


@pytest.mark.parametrize("own_streams", [False, True])
def test_many_threads_get_the_same_bits(torch, own_streams):
    shapes = [(batch, *SLICES.shape[1:]) for batch in (40, 64)]
    sources = [torch.randn(shapes[n % 2], dtype=torch.half, device="cuda") for n in range(6)]
    net = pdx.plan(SLICES.function, sources[0])
    expected = [net(x) for x in sources]
    assert_right(expected[1], sources[1], SLICES)

    def caller(index):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            results = [net(sources[index]) for _ in range(200)]
            return all(torch.equal(each, expected[index]) for each in results)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(caller, range(6)))


@pytest.mark.parametrize("is_new_size", [False, True])
def test_pytorch_captures_a_call(torch, sources, is_new_size):
    x, graph = torch.zeros_like(sources[0]), torch.cuda.CUDAGraph()
    net = pdx.plan(IMAGES.function, torch.cat([x, x]) if is_new_size else x)
    gc.collect()  # freeing an earlier test's kernels would wait for the device
    with torch.cuda.graph(graph):
        y = net(x)
    for source in sources[:2]:
        x.copy_(source)
        graph.replay()
        net(sources[2])
        assert_right(y, source)


def test_cupy_captures_a_call(cupy):
    x, stream = cupy.zeros(TOKENS.shape, "f4"), cupy.cuda.Stream(non_blocking=True)
    net = pdx.plan(TOKENS.function, x)
    gc.collect()
    with stream:
        cupy.cuda.Device().synchronize()
        stream.begin_capture()
        results = net(x)
        graph = stream.end_capture()
        bystanders = [cupy.ones(1 << size, "u1") for size in range(9, 20)]
        x.set(TOKENS.source())
        graph.launch()
        TOKENS.assert_right(tuple(each.get() for each in results), TOKENS.source())
        assert all(each.get().min() == each.get().max() == 1 for each in bystanders)


def test_a_step_on_the_host_cannot_be_captured(torch):
    x = torch.ones(4, dtype=torch.double, device="cuda")
    net = pdx.plan(np.exp, x)
    assert_close(net(x).cpu().numpy(), np.full(4, np.e))
    gc.collect()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(pdx.InvalidArguments, match="graph"):
            net(x)
