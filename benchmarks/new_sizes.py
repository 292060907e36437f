"""Race `optimize` against eager PyTorch on images that each have a new size: new_sizes.py [NETWORK]

It needs the `torch` extra and transformers. The two take turns on each image.
"""

import random
import sys
import time

import torch
import zoo

from primdispatch.host.cpu import cpu_name
from primdispatch.torch import optimize

IMAGES, SIDES = 60, range(160, 400)


def timed(model, x):
    start = time.perf_counter()
    return model(x), time.perf_counter() - start


@torch.no_grad()
def main(name="resnet50"):
    eager, example = zoo.network(name)
    ours = optimize(eager, example)
    sizes = random.Random(0).sample([(h, w) for h in SIDES for w in SIDES], IMAGES)
    our_seconds = eager_seconds = 0.0
    for size in sizes:
        x = torch.randn(*example.shape[:2], *size)
        (got, spent), (wanted, spent_by_eager) = timed(ours, x), timed(eager, x)
        if not (got - wanted).norm() <= 1e-4 * wanted.norm():
            raise SystemExit(f"the result is wrong at {size}")
        our_seconds, eager_seconds = our_seconds + spent, eager_seconds + spent_by_eager
    each = f"{our_seconds / IMAGES * 1e3:.1f} ms an image, eager {eager_seconds / IMAGES * 1e3:.1f}"
    print(f"{cpu_name()}, {name}: {each}: {eager_seconds / our_seconds:.2f} times its speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
