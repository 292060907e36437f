"""Drawn problems on the GPU engines' entries. The CPU's tests that take `engine` run there too."""

import pytest
from hypothesis import strategies as st
from support.cases import algorithm_of, check_drawn, entries_of, on_gpus
from support.geometry import BYTES, HALVES, problems
from support.gpu_samples import TENSOR_CORE_SAMPLES, WideWeights
from support.operations import Case, Product, Transposed
from support.places import EVERYTHING, gpu_entries

FORWARD = [Case, Transposed, Product]
on_tensor_cores = pytest.mark.parametrize("entry", gpu_entries("tensor_core"))


def without_window(case):
    ones = (1,) * len(case.size)
    return case.but(stride=ones, dilation=ones, padding=((0, 0),) * len(ones))


@pytest.mark.parametrize(("of", "entry"), on_gpus(entries_of(*FORWARD)))
def test_drawn_geometry_in_every_type(engine, of, entry):
    algorithm = algorithm_of(entry)
    dtypes = ("float32", *HALVES, *(() if algorithm == "tensor_core" else BYTES))
    count = 40 if EVERYTHING else {"opencl": 3, "model": 4, "cuda": 40}[engine]
    cases = problems(algorithm, dtypes, of)
    check_drawn(
        entry, cases.map(without_window) if algorithm == "pointwise" else cases, count, count
    )


@on_tensor_cores
@pytest.mark.parametrize("of", FORWARD)
def test_drawn_geometry_with_enough_channels_for_tma(engine, entry, of):
    def widened(case, channels):
        return case.but(k=channels) if of is Product else case.but(ic=channels, mode="zeros")

    cases = problems("any", ("float32", *HALVES), of)
    count = 40 if EVERYTHING or engine == "cuda" else 4
    check_drawn(entry, st.builds(widened, cases, st.sampled_from([64, 40, 96])), count, count)


@on_tensor_cores
@pytest.mark.parametrize("of", FORWARD)
@pytest.mark.parametrize("dtype", HALVES)
def test_drawn_geometry_with_f32_weights(engine, entry, dtype, of):
    def widened(case, channels):
        case = case.but(k=channels) if of is Product else case.but(ic=channels)
        return WideWeights(case)

    cases = st.builds(widened, problems("any", (dtype,), of), st.sampled_from([64, 3, 40, 328]))
    count = 12 if EVERYTHING or engine == "cuda" else 2
    check_drawn(entry, cases, count, count)


@on_tensor_cores
@pytest.mark.parametrize("case", TENSOR_CORE_SAMPLES)
def test_each_form_of_the_tensor_core_kernel(engine, entry, case):
    case.check(impl=entry)
