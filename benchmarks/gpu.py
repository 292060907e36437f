"""Race CUDA layers against cuDNN, and time whole networks: python benchmarks/gpu.py [SUITE...]

It needs the `cuda` extra and PyTorch with CUDA. docs/gpu.md has the method and the figures.
"""

import argparse
import functools
import math
import statistics
import time
from typing import NamedTuple

import torch
from gpu_networks import NETWORKS, Ours, Reference
from torch.nn import functional

import primdispatch as pdx

ROTATED_BYTES = 200e6  # four times an H100's L2, so that data comes from memory
ROUNDS = 7
NETWORK_BATCHES, NETWORK_CALLS, NETWORK_TOLERANCE = (1, 32), 8, 3e-3


class Layer(NamedTuple):
    ic: int
    size: int | tuple[int, int]
    oc: int
    kernel: int
    stride: int
    repeats: int  # in its network
    groups: int = 1
    batch: int = 64
    transposed: bool = False
    dtype: torch.dtype = torch.float16
    f32_weights: bool = False  # for us; cuDNN takes only the source's type

    def __str__(self):
        kind = "deconv " if self.transposed else f"g{self.groups} " if self.groups > 1 else ""
        kind += "f32 " if self.dtype == torch.float32 else ""
        return f"{kind}{self.ic}->{self.oc} at {self.size} k{self.kernel} s{self.stride}"


# fmt: off
RESNET50 = [
    (3, 224, 64, 7, 2, 1), (64, 56, 256, 1, 1, 4), (64, 56, 64, 1, 1, 1), (64, 56, 64, 3, 1, 3),
    (256, 56, 64, 1, 1, 2), (256, 56, 512, 1, 2, 1), (256, 56, 128, 1, 1, 1),
    (128, 56, 128, 3, 2, 1), (128, 28, 512, 1, 1, 4), (512, 28, 128, 1, 1, 3),
    (128, 28, 128, 3, 1, 3), (512, 28, 1024, 1, 2, 1), (512, 28, 256, 1, 1, 1),
    (256, 28, 256, 3, 2, 1), (256, 14, 1024, 1, 1, 6), (1024, 14, 256, 1, 1, 5),
    (256, 14, 256, 3, 1, 5), (1024, 14, 2048, 1, 2, 1), (1024, 14, 512, 1, 1, 1),
    (512, 14, 512, 3, 2, 1), (512, 7, 2048, 1, 1, 3), (2048, 7, 512, 1, 1, 2),
    (512, 7, 512, 3, 1, 2),
]
MOBILENET = [
    (32, 112, 1, 1), (64, 112, 2, 1), (128, 56, 1, 1), (128, 56, 2, 1), (256, 28, 1, 1),
    (256, 28, 2, 1), (512, 14, 1, 5), (512, 14, 2, 1), (1024, 7, 1, 1),
]
# fmt: on
UPSCALE = Layer(36, (360, 640), 4, 3, 3, 1, batch=1, transposed=True)
SUITES = {
    "resnet50": [Layer(*layer) for layer in RESNET50],
    "f32_weights": [Layer(*layer, f32_weights=True) for layer in RESNET50],
    "depthwise": [Layer(c, size, c, 3, stride, n, groups=c) for c, size, stride, n in MOBILENET],
    "upscale": [UPSCALE],
    "upscale_f32": [UPSCALE._replace(dtype=torch.float32)],
}


def random(*shape, dtype, scale=1.0):
    values = (torch.randn(shape, device="cuda") * scale).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def contenders(layer, x):
    """Our plan, and functions of the source: cuDNN's ways to the same result, and its bare sums."""
    ic, k = layer.ic // layer.groups, layer.kernel
    channels = (ic, layer.oc) if layer.transposed else (layer.oc, ic)
    w = random(*channels, k, k, dtype=layer.dtype, scale=(ic * k * k) ** -0.5)
    b = random(layer.oc, dtype=layer.dtype)
    if layer.transposed:

        def upscale(x, w=w, b=b):
            return functional.conv_transpose2d(x, w, b, layer.stride)

        plan = pdx.plan_conv_transpose(x, w, b, stride=layer.stride)
        exact = upscale(x.double(), w.double(), b.double())
        return exact, {"ours": plan, "eager": upscale, "bare": lambda x: upscale(x, b=None)}

    window = ((layer.stride,) * 2, (k // 2,) * 2, (1, 1), layer.groups)
    options = dict(zip(("stride", "padding", "dilation", "groups"), window, strict=True))
    return functional.conv2d(x.double(), w.double(), b.double(), *window).relu(), {
        "ours": pdx.plan_conv(
            x, w.float() if layer.f32_weights else w, b, post_ops="relu", **options
        ),
        "eager": lambda x: functional.conv2d(x, w, b, *window).relu_(),
        "fused": lambda x: torch.cudnn_convolution_relu(x, w, b, *window),
        "bare": lambda x: functional.conv2d(x, w, None, *window),
    }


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


def race(layer):
    size = layer.size if isinstance(layer.size, tuple) else (layer.size,) * 2
    x = random(layer.batch, layer.ic, *size, dtype=layer.dtype)
    exact, functions = contenders(layer, x)
    for name, function in functions.items():
        error = float((function(x) - exact).norm() / exact.norm())
        if name != "bare" and not error <= (1e-3 if layer.dtype == torch.float16 else 2e-5):
            raise SystemExit(f"{name} is wrong on {layer}: relative error {error:.2g}")
    count = max(8, math.ceil(ROTATED_BYTES / ((x.numel() + exact.numel()) * x.itemsize)))
    sources = [torch.randn_like(x) for _ in range(count)]
    graphs = {name: captured(function, sources) for name, function in functions.items()}
    times = in_turns({name: graph.replay for name, (graph, _) in graphs.items()}, count)
    host = [host_microseconds(functions[name], x) for name in ("ours", "eager")]
    best = min(times["eager"], times.get("fused", math.inf))
    return functions["ours"].impl, (times["ours"], best, times["bare"]), host


def row(name, ours, cudnn, bare, note=""):
    ratios = f"{cudnn / ours:7.2f}{bare / ours:7.2f}"
    print(f"{name:<40}{ours:9.1f}{cudnn:9.1f}{bare:9.1f}{ratios}  {note}", flush=True)


def race_layers(name):
    print(f"\n{name:<40}{'ours':>9}{'cuDNN':>9}{'bare':>9}{'cuDNN':>7}{'bare':>7}")
    totals, host = [0.0] * 3, []
    for layer in SUITES[name]:
        impl, times, held = race(layer)
        row(f"{layer.repeats} x {layer}", *times, impl)
        totals = [sum_ + layer.repeats * t for sum_, t in zip(totals, times, strict=True)]
        host.append(held)
    ours, theirs = map(statistics.median, zip(*host, strict=True))
    row("total", *totals, f"a call holds Python for {ours:.0f}, eager PyTorch's {theirs:.0f}")


def race_network(network, batch, shows_layers):
    """Plain calls, each of which replays our graph, and the same calls in one of PyTorch's."""
    shape = (batch, 3, NETWORKS[network], NETWORKS[network])
    sources = [random(*shape, dtype=torch.float16) for _ in range(NETWORK_CALLS)]
    ours = pdx.plan(functools.partial(Ours().run, network), sources[0])
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = Reference().run(network, sources[0][-2:].float())
    error = float((ours(sources[0])[-2:] - exact).norm() / exact.norm())
    if not error <= NETWORK_TOLERANCE:
        raise SystemExit(f"{network.__name__} is wrong: relative error {error:.2g}")

    def calls():
        for x in sources:
            ours(x)

    graph, _results = captured(ours, sources)
    times = in_turns({"calls": calls, "captured": graph.replay}, NETWORK_CALLS).values()
    cells = "".join(f"{t:10.1f}" for t in (*times, host_microseconds(ours, sources[0], 20)))
    print(f"{f'{network.__name__}, batch {batch}':<28}{cells}{error:10.1e}", flush=True)
    if shows_layers:
        print(ours.profile(sources[0]), end="\n\n")


def main():
    networks = {network.__name__: network for network in NETWORKS}
    known = [*SUITES, "networks", *(f"networks:{name}" for name in networks)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(known))
    parser.add_argument("--layers", action="store_true", help="print each network's profile")
    arguments = parser.parse_args()
    names = arguments.suites or [*SUITES, "networks"]
    if unknown := set(names) - set(known):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    versions = f"cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}. Microseconds, and theirs over ours.")
    for name in names:
        if name in SUITES:
            race_layers(name)
            continue
        heads = "".join(f"{head:>10}" for head in ("calls", "captured", "in Python", "error"))
        print(f"\n{name:<28}{heads}")
        for network in [networks[name.partition(":")[2]]] if ":" in name else NETWORKS:
            for batch in NETWORK_BATCHES:
                race_network(network, batch, arguments.layers)


if __name__ == "__main__":
    main()
