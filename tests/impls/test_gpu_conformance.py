"""The CPU's conformance tests, forced onto each entry of the GPU engines.

PoCL takes most of a second to compile each kernel, so there each test runs once, and the entries
take turns. PRIMDISPATCH_TEST_ALL=1 runs every combination, as is always done on CUDA.
"""
# ruff: noqa: F811  (the imported fixtures)

import inspect
import itertools
from typing import NamedTuple

import pytest
import test_conformance
import test_deconvolution
import test_field_cases
import test_gradients
import test_half
import test_integers
import test_matmul
import test_operations
import test_post_ops
import test_promises
from hypothesis import strategies as st
from support.cases import check_drawn
from support.engines import EVERYTHING, MARKS, ON_TENSOR_CORES, entry, model, runs_on  # noqa: F401
from support.geometry import BYTES, HALVES, problems
from support.gpu_samples import TENSOR_CORE_SAMPLES, WideWeights
from support.layers import Layer
from support.operations import Case, DataGradient, Product, Transposed

CONV = [(Case, name) for name in ("direct", "depthwise", "pointwise", "tensor_core")]
DECONV = [(Transposed, "direct"), (Transposed, "tensor_core")]
GEMM = [(Product, "gemm"), (Product, "tensor_core")]
MATMUL = [*GEMM, (Product, "gemv")]
GRADIENT = [(DataGradient, "direct"), (DataGradient, "tensor_core")]
FORWARD = CONV + DECONV + MATMUL
EXACT = [pair for pair in FORWARD if pair[1] != "tensor_core"]
DIRECT, POINTWISE, CHOSEN = [(Case, "direct")], [(Case, "pointwise")], [(Case, None)]


class Suite(NamedTuple):
    module: object
    entries: list
    names: str  # of its tests, less "test_". Those with a star compile too much for the short run


SUITES = [
    Suite(
        test_conformance,
        CONV,
        """channels_around_the_vector_tiles pixels_around_the_register_tiles*
        padding_wider_than_the_source threads_share_a_fused_batch half_types_are_summed_in_f32
        a_long_reduction_of_constants_does_not_drift a_non_finite_value_stays_in_its_windows
        subnormal_weights_leave_the_floating_point_mode_alone an_empty_batch
        deterministic_bits_do_not_depend_on_threads""",
    ),
    Suite(test_conformance, POINTWISE, "one_pixel_of_very_many_channels_does_not_drift"),
    Suite(
        test_operations,
        DECONV + MATMUL,
        """pixels_around_the_register_tiles* threads_share_a_fused_batch*
        a_non_finite_value_stays_in_its_sums an_empty_batch""",
    ),
    Suite(test_deconvolution, DECONV, "special_windows phases_with_fewer_taps_do_not_spread_a_nan"),
    Suite(test_deconvolution, DECONV[:1], "out_may_overlap_the_source"),
    Suite(test_gradients, GRADIENT, "half_types"),
    Suite(test_gradients, GRADIENT[:1], "cells_that_no_window_reads"),
    # Not in tf32: the first has a lone sum that cancels, which leaves no relative bound.
    Suite(
        test_matmul,
        GEMM[:1],
        "batches_broadcast_and_vectors_lose_their_axis* out_may_be_either_operand",
    ),
    Suite(
        test_matmul,
        MATMUL,
        """any_strides a_long_sum_of_constants_does_not_drift
        a_nan_in_the_weights_stays_in_its_column""",
    ),
    Suite(test_matmul, MATMUL[::2], "leftover_rows_columns_and_terms*"),
    Suite(
        test_matmul,
        CHOSEN,
        """empty_sizes broadcast_and_unaligned_operands*
        a_plan_copies_the_weights_and_serves_other_shapes*""",
    ),
    Suite(
        test_half,
        FORWARD,
        """a_residual_and_a_sum another_type_of_result
        a_nan_is_stored_as_a_nan_and_stays_in_its_sums""",
    ),
    Suite(test_half, EXACT, "every_value_is_read_exactly_and_rounded_to_even"),
    Suite(
        test_integers,
        EXACT,
        """extreme_values_in_all_four_sign_pairs requantisation_with_fused_steps
        no_step_is_fused_or_folded a_plan_takes_new_source_and_destination_values_on_each_call""",
    ),
    Suite(
        test_integers,
        DIRECT,
        """padding_counts_as_the_zero_point_and_modes_repeat_the_source huge_results_saturate""",
    ),
    Suite(
        test_post_ops,
        POINTWISE,
        """activations_on_ordinary_and_extreme_values activations_reach_their_limits_at_infinity
        activations_keep_their_relative_accuracy_near_zero order_scales_and_zero_points
        binary_operations_on_every_pair_of_special_values
        operands_broadcast_to_the_result_in_its_layout*""",
    ),
    Suite(test_promises, CONV, "sixteen_bit_results_saturate"),
    Suite(
        test_field_cases,
        CHOSEN,
        """odd_weights_keep_their_lowest_bit padding_stands_for_real_zero ties_go_to_even
        a_combined_scale_above_one each_transposed_group_gets_its_own_bias
        uneven_padding_trims_without_shifting an_inverse_stft* same_padding_never_crops*
        same_padding_counts_the_dilation* depthwise_with_two_filters_a_channel
        a_views_steps_and_offset_both_count* negative_strides* a_fused_relu_keeps_a_nan
        a_long_filter_does_not_spread_a_nan a_float16_sum_does_not_stick_at_2048
        weights_changed_in_place_are_packed_again* an_empty_batch""",
    ),
]


def variants(function):
    """The test's own parameters, other than the entry."""
    marks = getattr(function, "pytestmark", ())
    lists = []
    for names, values in (mark.args[:2] for mark in marks if mark.name == "parametrize"):
        if isinstance(names, str):
            names, values = [names], [[value] for value in values]
        if "entry" not in names:
            lists.append([list(zip(names, row, strict=True)) for row in values])
    return [dict(itertools.chain(*rows)) for rows in itertools.product(*lists)]


def borrowed_tests():
    turn = itertools.count()
    for where, suite in itertools.product(MARKS, SUITES):
        for name in suite.names.split():
            function = getattr(suite.module, f"test_{name.rstrip('*')}")
            runs = [
                (of, algorithm, index, given)
                for index, given in enumerate(variants(function))
                for of, algorithm in suite.entries
                if runs_on(where, algorithm)
            ]
            if where != "cuda" and runs and not EVERYTHING:
                runs = [] if name.endswith("*") else [runs[5 * next(turn) % len(runs)]]
            for of, algorithm, index, given in runs:
                label = f"{where}-{of.__name__}-{algorithm}-{name.rstrip('*')}-{index}"
                values = (where, of, algorithm, function, given)
                yield pytest.param(*values, marks=MARKS[where], id=label)


def without_window(case):
    ones = (1,) * len(case.size)
    return case.but(stride=ones, dilation=ones, padding=((0, 0),) * len(ones))


@pytest.fixture(autouse=True)
def _as_the_cpus_tests_need(algorithm, monkeypatch):
    monkeypatch.setattr(test_field_cases, "runnable", lambda of: ())  # the CPU's entries
    if algorithm == "tensor_core":
        check = Layer.check
        monkeypatch.setattr(Layer, "check", lambda *a, **attr: check(*a, fpmath="tf32", **attr))


@pytest.mark.parametrize(("where", "of", "algorithm", "test", "given"), list(borrowed_tests()))
def test_as_on_the_cpu(entry, of, test, given):
    wanted = inspect.signature(test).parameters
    test(**{k: v for k, v in {"entry": entry, "of": of, **given}.items() if k in wanted})


@pytest.mark.parametrize(
    ("where", "of", "algorithm"),
    [
        pytest.param(where, of, algorithm, marks=marks, id=f"{where}-{of.__name__}-{algorithm}")
        for where, marks in MARKS.items()
        for of, algorithm in FORWARD
        if runs_on(where, algorithm)
    ],
)
def test_drawn_geometry_in_every_type(entry, where, of, algorithm):
    dtypes = ("float32", *HALVES, *BYTES * (algorithm != "tensor_core"))
    short = 3 if where == "opencl" else 4
    count = 40 if EVERYTHING or where == "cuda" else short
    cases = problems(algorithm, dtypes, of)
    check_drawn(
        entry, cases.map(without_window) if algorithm == "pointwise" else cases, count, count
    )


@pytest.mark.parametrize("of", [Case, Transposed, Product])
@pytest.mark.parametrize("algorithm", ["tensor_core"])
@pytest.mark.parametrize("where", ON_TENSOR_CORES)
def test_drawn_geometry_with_enough_channels_for_tma(entry, where, of):
    def widened(case, channels):
        return case.but(k=channels) if of is Product else case.but(ic=channels, mode="zeros")

    cases = problems("any", ("float32", *HALVES), of)
    count = 40 if EVERYTHING or where == "cuda" else 4
    check_drawn(entry, st.builds(widened, cases, st.sampled_from([64, 40, 96])), count, count)


@pytest.mark.parametrize("of", [Case, Transposed, Product])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("algorithm", ["tensor_core"])
@pytest.mark.parametrize("where", ON_TENSOR_CORES)
def test_drawn_geometry_with_f32_weights(entry, where, dtype, of):
    def widened(case, channels):
        case = case.but(k=channels) if of is Product else case.but(ic=channels)
        return WideWeights(case)

    cases = st.builds(widened, problems("any", (dtype,), of), st.sampled_from([64, 3, 40, 328]))
    count = 12 if EVERYTHING or where == "cuda" else 2
    check_drawn(entry, cases, count, count)


@pytest.mark.parametrize("case", TENSOR_CORE_SAMPLES)
@pytest.mark.parametrize("algorithm", ["tensor_core"])
@pytest.mark.parametrize("where", ON_TENSOR_CORES)
def test_each_form_of_the_tensor_core_kernel(entry, case):
    case.check(impl=entry)
