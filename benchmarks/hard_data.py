"""What NaN, Inf and outliers cost the FFT and Winograd, as a multiple of the clean run's time."""

import time

import numpy as np

import primdispatch as pdx

LAYERS = {
    "1024x1024, 41x41": ((1, 1024, 1024), (1, 1, 41, 41), "float32"),
    "512x512, 11x11, f64": ((1, 512, 512), (1, 1, 11, 11), "float64"),
    "600x600, 301x301": ((1, 600, 600), (1, 1, 301, 301), "float32"),
    "96x96x96, 21x21x21": ((1, 96, 96, 96), (1, 1, 21, 21, 21), "float32"),
    "2,000,000, 4,095": ((1, 2_000_000), (1, 1, 4095), "float32"),
    "64 channels, 56x56, 3x3": ((64, 56, 56), (64, 64, 3, 3), "float32"),
}
VALUES = {"NaN": np.nan, "Inf": np.inf, "fill value": 9.96921e36}


def seconds(plan, x):
    start = time.perf_counter()
    plan(x)
    return time.perf_counter() - start


def main():
    rng = np.random.default_rng(0)
    print(f"{'':26}{'entry':16}{'clean, ms':>10}", *(f"{name:>11}" for name in VALUES))
    for name, (src, weights, dtype) in LAYERS.items():
        clean = rng.standard_normal(src).astype(dtype)
        plan, sources = pdx.plan_conv(clean, rng.standard_normal(weights)), [clean]
        for value in VALUES.values():
            sources.append(clean.copy())
            sources[-1][tuple(size // 3 for size in src)] = value
        best, *others = np.min([[seconds(plan, x) for x in sources] for _ in range(9)], axis=0)
        print(f"{name:26}{plan.impl:16}{best * 1e3:10.2f}", *(f"{t / best:11.2f}" for t in others))


if __name__ == "__main__":
    main()
