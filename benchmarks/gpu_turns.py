"""Timing CUDA work in turns, for gpu.py and gpu_networks.py."""

import statistics
import time

import torch

ROUNDS = 7


def setting():
    versions = f"cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, {versions}. Microseconds, and theirs over ours."


def random(*shape, dtype, scale=1.0):
    """Channels-last, if it is an image or a volume."""
    values = (torch.randn(shape, device="cuda") * scale).to(dtype)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return values.contiguous(memory_format=formats.get(len(shape), torch.contiguous_format))


def captured(function, sources):
    """A graph of one call on each source. The results stay alive, so each has its own memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(x) for x in sources]
    return graph, results


def microseconds(run, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # keeps the device busy while the timed one is launched
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def in_turns(runs, calls):
    """The median time of one call, for runs that each make so many."""
    rounds = [[microseconds(run, calls) for run in runs.values()] for _ in range(ROUNDS)]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def host_microseconds(function, x, calls=100):
    """The time for which one call holds up Python."""
    function(x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(x)
    return (time.perf_counter() - start) * 1e6 / calls
