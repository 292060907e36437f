"""Race `optimize` against Inductor, on CUDA in f16: python benchmarks/gpu_networks.py [NETWORK...]

It needs the `cuda` extra, transformers and PyTorch with CUDA. docs/gpu.md has the method.
"""

import argparse

import torch
import torch._inductor.config
import zoo
from gpu_turns import captured, host_microseconds, in_turns, random, setting

from primdispatch.torch import optimize

USUAL = ("resnet50", "mobilenet_v2", "efficientnet_b0", "unet", "vit_small")
BATCHES, CALLS = (1, 32), 8
COLUMNS = ("calls", "captured", "Inductor", "in Python", "ratio", "error", "its error")


def relative_error(result, exact):
    return float((result - exact).norm() / exact.norm())


@torch.no_grad()
def race(name, model, shape, shows_layers=False):
    """Our plain calls, the same captured in a CUDA graph, and Inductor's calls in such a graph."""
    sources = [random(*shape, dtype=torch.float16) for _ in range(CALLS)]
    model = model.to("cuda", torch.float16)
    if len(shape) == 4:
        model = model.to(memory_format=torch.channels_last)
    ours = optimize(model, sources[0])
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = model.float()(sources[0].float())
    torch.compiler.reset()
    inductor = torch.compile(model.half(), dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        errors = [relative_error(each(sources[0]), exact) for each in (ours, inductor)]
    if not errors[0] <= 2 * errors[1]:
        raise SystemExit(f"{name} is wrong: relative errors of {errors}")

    graphs = [captured(each, sources) for each in (ours, inductor)]
    runs = {"calls": lambda: list(map(ours, sources))}
    runs |= {"captured": graphs[0][0].replay, "Inductor": graphs[1][0].replay}
    times = in_turns(runs, CALLS)
    cells = [f"{t:.1f}" for t in (*times.values(), host_microseconds(ours, sources[0], 20))]
    cells += [f"{times['Inductor'] / times['calls']:.2f}", *(f"{error:.1e}" for error in errors)]
    print(f"{f'{name}, batch {shape[0]}':<28}" + "".join(f"{c:>10}" for c in cells), flush=True)
    if shows_layers:
        print(ours.profile(sources[0]), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(zoo.NETWORKS))
    parser.add_argument("--layers", action="store_true", help="print each network's profile")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(zoo.NETWORKS):
        parser.error(f"unknown networks: {', '.join(unknown)}")
    torch.backends.cudnn.benchmark = True
    print(setting(), " " * 28 + "".join(f"{column:>10}" for column in COLUMNS), sep="\n")
    for name in arguments.networks or USUAL:
        for batch in BATCHES:
            model, x = zoo.network(name)
            race(name, model, (batch, *x.shape[1:]), arguments.layers)


if __name__ == "__main__":
    main()
