"""Threads and `fork`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import entries, normal, typical
from processes import run_python
from threadpoolctl import threadpool_info, threadpool_limits

import primdispatch as pdx
from primdispatch.arrays import epilogue
from primdispatch.arrays.blas import blas_threads


@pytest.mark.parametrize("entry", entries())
def test_four_threads_call_a_plan_whose_own_thread_has_ended(entry):
    case = typical(entry, size=(37, 41))
    x, w, b = case.data()
    with ThreadPoolExecutor(1) as pool:
        plan = pool.submit(
            pdx.plan_conv, x, w, b, groups=case.groups, impl=entry, threads=2
        ).result()
    sources = [normal(*x.shape, seed=seed) for seed in range(4)]
    together = threading.Barrier(4, timeout=60)

    def repeat(src):
        together.wait()
        return [plan(src) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(repeat, sources))
    for src, repeated in zip(sources, results, strict=True):
        np.testing.assert_array_equal(repeated, [plan(src)] * 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_repeats_a_threaded_call():
    printed = run_python("""
        import os, signal, numpy as np, primdispatch as pdx
        rng = np.random.default_rng(0)
        x, w = rng.random((4, 64, 56, 56), "float32"), rng.random((64, 64, 3, 3), "float32")
        plan = pdx.plan_conv(x, w, threads=2)
        calls = [
            lambda: plan(x),
            lambda: pdx.conv(x, w, threads=2),
            lambda: pdx.conv(x, w, threads=2, max_isa="numpy"),
        ]
        before = [call() for call in calls]
        child = os.fork()
        signal.alarm(60)
        same = all(np.array_equal(call(), y) for call, y in zip(calls, before))
        if not child:
            pdx.plan_conv(x[:, :5], w[:7, :5], threads=2)(x[:, :5])
            os._exit(0 if same else 1)
        print(same, os.waitpid(child, 0)[1])
    """)
    assert printed.split() == ["True", "0"]


def blas_limits():
    """Of each BLAS that is loaded. The guard need only hold NumPy's, so tests take the least."""
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.fixture
def _three_blas_threads():
    with threadpool_limits(3, "blas"):
        if set(blas_limits()) != {3}:
            pytest.skip("threadpoolctl cannot steer this BLAS")
        yield


@pytest.mark.usefixtures("_three_blas_threads")
def test_the_last_caller_out_restores_the_blas_limit():
    first, second = blas_threads(1), blas_threads(2)
    first.__enter__()
    with second:
        both = min(blas_limits())
        first.__exit__(None, None, None)
        assert (both, min(blas_limits())) == (1, 2)
    assert min(blas_limits()) == 3


@pytest.mark.usefixtures("_three_blas_threads")
def test_threads_limits_blas_until_the_call_ends_even_if_interrupted(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt(min(blas_limits()))

    monkeypatch.setattr(epilogue, "calls", interrupt)
    with pytest.raises(KeyboardInterrupt) as stopped:
        pdx.conv(normal(1, 32, 32, 32), normal(32, 32, 3, 3), impl="im2col_gemm", threads=1)
    assert (stopped.value.args, min(blas_limits())) == ((1,), 3)


def test_any_thread_can_set_the_blas_limit():
    def least_inside():
        with blas_threads(1):
            return min(blas_limits())

    if not (before := blas_limits()):
        pytest.skip("threadpoolctl cannot steer this BLAS")
    with ThreadPoolExecutor(1) as pool:
        assert [least_inside(), pool.submit(least_inside).result(), least_inside()] == [1, 1, 1]
    assert blas_limits() == before
