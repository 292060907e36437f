"""How the library behaves inside a process: process.py [SECTION ...]. For Linux.

Each line is measured in a forked child of its own, with an empty disk cache.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import timeit
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import primdispatch as pdx
from primdispatch.backends.numpy import buffers
from primdispatch.host.cpu import core_budget, cpu_name
from primdispatch.host.store import KERNELS

Lines = Iterator[tuple[str, Callable[[], str]]]
MIB = 1 << 20


def ones(*shape: int, dtype: str = "float32") -> np.ndarray:
    return np.ones(shape, dtype)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def shapes() -> Lines:
    """2,000 different shapes: the time, the resident memory added, and the kernels compiled."""

    def stream(call: Callable[[int], Any]) -> str:
        before, started = resident_bytes(), time.perf_counter()
        for n in range(2000):
            call(n)
        seconds, added = time.perf_counter() - started, (resident_bytes() - before) / MIB
        return f"{seconds:.0f} s, {added:.0f} MiB, {len(list(KERNELS.folder.iterdir()))} kernels"

    def image(n: int, channels: int) -> np.ndarray:
        return ones(1, channels, 32 + n % 50, 32 + n // 50)

    streams: dict[str, Callable[[int], Any]] = {
        "conv": lambda n: pdx.conv(image(n, 16), ones(32, 16, 3, 3), padding=1),
        "conv_transpose": lambda n: pdx.conv_transpose(
            image(n, 32), ones(32, 16, 4, 4), stride=2, padding=1
        ),
        "conv_backward_weights": lambda n: pdx.conv_backward_weights(
            image(n, 16), image(n, 32), (32, 16, 3, 3), padding=1
        ),
        "matmul, M": lambda n: pdx.matmul(ones(16 + n, 256), ones(256, 256)),
        "matmul, K": lambda n: pdx.matmul(ones(8, 32, 64 + n), ones(8, 64 + n, 64)),
        "matmul, N": lambda n: pdx.matmul(ones(8, 32, 64), ones(8, 64, 64 + n)),
        "matmul, N, int8": lambda n: pdx.matmul(
            ones(8, 32, 64, dtype="uint8"), ones(8, 64, 64 + n, dtype="int8")
        ),
    }
    for name, call in streams.items():
        yield name, partial(stream, call)


def interrupts() -> Lines:
    """The longest time in which Python could not have seen Ctrl-C, over the first 2 s of a call."""

    def longest_wait(prepare: Callable[[], Callable[[], Any]]) -> str:
        call, ticks = prepare(), [time.perf_counter()]

        def tick(*_: object) -> None:
            ticks.append(time.perf_counter())
            if ticks[-1] > ticks[0] + 2:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        with contextlib.suppress(KeyboardInterrupt):
            call()
            signal.setitimer(signal.ITIMER_REAL, 0)
        ticks.append(time.perf_counter())
        assert pdx.matmul(ones(256, 256), ones(256, 256)).min() == 256
        return f"{np.diff(ticks).max():.2f} s"

    def calls(max_isa: str | None) -> dict[str, Callable[[], Callable[[], Any]]]:
        x, w, a = (
            partial(ones, *shape) for shape in ((16, 512, 128, 128), (512, 512, 4, 4), (8192, 8192))
        )
        return {
            "conv": lambda: partial(pdx.conv, x(), w(), max_isa=max_isa),
            "conv_transpose": lambda: partial(
                pdx.conv_transpose, x(), w(), stride=2, max_isa=max_isa
            ),
            "conv_backward_weights": lambda: partial(
                pdx.conv_backward_weights, x(), x(), w().shape, padding="same", max_isa=max_isa
            ),
            "matmul": lambda: partial(pdx.matmul, a(), a(), max_isa=max_isa),
            "plan_matmul": lambda: partial(pdx.plan_matmul, a(), a(), max_isa=max_isa),
        }

    for max_isa in (None, "numpy"):
        for name, prepare in calls(max_isa).items():
            yield f"{name}, {max_isa or 'generated'}", partial(longest_wait, prepare)


def idle() -> Lines:
    """The share of a core that the process takes in the 2 s after a threaded call."""

    def share(max_isa: str | None) -> str:
        x = ones(4, 64, 56, 56)
        plan = pdx.plan_conv(x, ones(64, 64, 3, 3), max_isa=max_isa)
        time.sleep(0.5)  # BLAS's own threads spin once they have started
        plan(x)
        before = time.process_time()
        time.sleep(2)
        return f"{(time.process_time() - before) / 2:.2%}"

    for max_isa in (None, "numpy"):
        yield max_isa or "generated", partial(share, max_isa)


def scaling() -> Lines:
    """One and ten million pixels of 16 channels: the best of five times, and the peak scratch."""

    def compare(prepare: Callable[[np.ndarray], Callable[[], Any]]) -> str:
        calls, peaks = [prepare(ones(1, 16, rows, 1000)) for rows in (1000, 10_000)], []
        for call in calls:
            call()
            buffers.SHARED.idle.clear()
            tracemalloc.start()
            call()
            peaks.append(tracemalloc.get_traced_memory()[1] / MIB)
            tracemalloc.stop()
        small, large = np.min([[timeit.timeit(c, number=1) for c in calls] for _ in range(5)], 0)
        return f"{large / small:.1f} times the time, {peaks[0]:.1f} and {peaks[1]:.1f} MiB"

    def into_out(function: Callable[..., Any], x: np.ndarray, w: np.ndarray, **options: Any) -> Any:
        return partial(function, x, w, out=function(x, w, **options), **options)

    w = ones(16, 16, 3, 3)
    preparations: dict[str, Callable[[np.ndarray], Callable[[], Any]]] = {
        "conv": lambda x: into_out(pdx.conv, x, w, padding=1),
        "conv, numpy": lambda x: into_out(pdx.conv, x, w, padding=1, max_isa="numpy"),
        "conv_transpose": lambda x: into_out(pdx.conv_transpose, x, w[:, :4], stride=2),
        "conv_backward_weights": lambda x: partial(
            pdx.conv_backward_weights, x, x, w.shape, padding=1
        ),
        "matmul": lambda x: into_out(pdx.matmul, x.reshape(-1, 16), ones(16, 16)),
    }
    for name, prepare in preparations.items():
        yield name, partial(compare, prepare)


def offsets() -> Lines:
    """Each family of kernels on 8-bit tensors of over 2**31 elements. It needs 7 GB.

    The source is zero but for a patch at its far end. The far end of the result must be what the
    reference gives for that patch alone, and all before it zero.
    """
    random = partial(np.random.default_rng(0).integers, -2, 3, dtype="int8")

    def forward(
        function: Callable[..., Any], impl: str, pixel: int, w: np.ndarray, **options: Any
    ) -> str:
        x = np.zeros((1, 2**31 // (4096 * pixel) + 64, 4096, pixel), "int8")
        if options.pop("planes", False):
            x = x.reshape(1, pixel, -1, 4096).transpose(0, 2, 3, 1)
        x[:, -4:] = random(x[:, -4:].shape)
        run = partial(function, dst_dtype="int8", **options)
        expected, result = run(x[:, -8:], w, impl="reference"), run(x, w, impl=impl)
        rows = expected.shape[1]
        is_right = np.array_equal(result[:, -rows:], expected) and not result[:, :-rows].any()
        return verdict(is_right and expected.any(), x.size, result.size)

    def weights(impl: str, rows: int, order: Any) -> str:
        a, b = random((rows, 4096)), np.zeros((4096, 2**19 + 4096), "int8", order)
        b[-64:, -64:] = random((64, 64))
        result = pdx.matmul(a, b, impl=impl)
        is_right = np.array_equal(result[:, -64:], a.astype(int) @ b[:, -64:])
        return verdict(is_right and not result[:, :-64].any(), b.size)

    def gradient(impl: str, groups: int) -> str:
        x = np.zeros((1, 2**31 // (4096 * 16) + 64, 4096, 16), "int8")
        x[:, -4:] = random(x[:, -4:].shape)
        options = {"weights_shape": (16, 16 // groups, 2, 2), "groups": groups, **last}
        run = partial(pdx.conv_backward_weights, padding="same", **options)
        expected, result = run(x[:, -8:], x[:, -8:], impl="reference"), run(x, x, impl=impl)
        return verdict(all(map(np.array_equal, result, expected)), x.size)

    def verdict(is_right: bool, *sizes: int) -> str:
        assert is_right, "a wrong result"
        return "right, on " + " and ".join(f"{size / 2**31:.3f}" for size in sizes) + " x 2**31"

    last: dict[str, Any] = {"layout": "nhwc"}
    conv, up = (partial(forward, f, padding="same", **last) for f in (pdx.conv, pdx.conv_transpose))
    yield "planar", partial(conv, "planar", 2, random((2, 2, 3, 3)), planes=True)
    yield "planar, interleaved", partial(conv, "planar", 2, random((2, 2, 3, 3)))
    yield "depthwise", partial(conv, "depthwise", 32, random((32, 1, 3, 3)), groups=32)
    yield "grouped", partial(conv, "grouped", 32, random((32, 2, 3, 3)), groups=16)
    yield "winograd", partial(conv, "winograd", 16, random((16, 16, 3, 3)))
    yield "pointwise", partial(conv, "pointwise", 16, random((16, 16, 1, 1)))
    yield (
        "pointwise, reordered",
        partial(conv, "pointwise", 16, random((16, 16, 1, 1)), planes=True),
    )
    yield "indirect_gemm", partial(conv, "indirect_gemm", 16, random((16, 16, 2, 2)))
    yield "subpixel", partial(up, "subpixel", 32, random((32, 16, 3, 1)), stride=(2, 1))
    yield (
        "depthwise, transposed",
        partial(up, "depthwise", 32, random((32, 1, 3, 1)), stride=(2, 1), groups=32),
    )
    yield "gemm", partial(forward, pdx.matmul, "gemm", 16, random((16, 16)))
    yield "gemm, weights", partial(weights, "gemm", 9, "C")
    yield "gemm, weights as [N][K]", partial(weights, "gemm", 9, "F")
    yield "gemv", partial(weights, "gemv", 1, "C")
    yield "gemv, weights as [N][K]", partial(weights, "gemv", 1, "F")
    yield "weights gradient", partial(gradient, "gemm", 1)
    yield "weights gradient, depthwise", partial(gradient, "depthwise", 16)


def show(name: str, measure: Callable[[], str]) -> None:
    warnings.simplefilter("ignore", pdx.PerformanceWarning)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRIMDISPATCH_CACHE_DIR"] = folder
        print(f"  {name:36}{measure()}", flush=True)


def main(chosen: list[str]) -> int:
    """A choice is a section, or a section and the start of a line's name: "offsets:gemv"."""
    print(f"{cpu_name()}, {core_budget()} cores", flush=True)
    sections = {each.__name__: each for each in (shapes, interrupts, idle, scaling, offsets)}
    failed = False
    for section, _, start in (choice.partition(":") for choice in chosen or sections):
        print(section, flush=True)
        for name, measure in sections[section]():
            if name.startswith(start):
                child = multiprocessing.get_context("fork").Process(
                    None, show, args=(name, measure)
                )
                child.start()
                child.join()
                failed |= child.exitcode != 0
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
