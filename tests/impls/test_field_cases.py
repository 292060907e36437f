"""Inputs that broke other convolution libraries, on every entry that accepts them."""

import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, normal, reasons, runnable
from support.layers import assert_same, is_integer
from support.operations import Case, Transposed

import primdispatch as pdx


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def f32(values, *shape):
    return np.array(values, "float32").reshape(shape)


def check(expected, src, weights, of=Case, **options):
    """Left to the library, and forced onto each entry. `expected` has the result's shape."""
    for entry in (None, *runnable(of)):
        try:
            y = getattr(pdx, of.function)(src, weights, impl=entry, **options)
        except pdx.Unimplemented:
            assert entry not in (None, "reference:numpy")
        else:
            if is_integer(src.dtype):
                assert_same(y, np.asarray(expected, options.get("dst_dtype", "int32")))
            else:
                assert_close(y, np.asarray(expected, "float64"))


def per_channel(values, *size):
    return np.multiply.outer([values], np.ones(size))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_odd_weights_keep_their_lowest_bit(engine, dtype):
    src, weights = ones(1, 3, 64, 64, dtype=dtype), ones(8, 3, 5, 5, dtype="int8")
    check(np.full((1, 8, 60, 60), 75), src, weights)


def test_padding_stands_for_real_zero(engine):
    src, weights = np.full((1, 1, 3, 3), 130, "uint8"), ones(1, 1, 3, 3, dtype="int8")
    check([[[[8, 12, 8], [12, 18, 12], [8, 12, 8]]]], src, weights, src_zero_point=128, padding=1)


@pytest.mark.parametrize("repeats", [(1, 1, 1), (1, 19, 7)], ids=["tail", "body and tail"])
def test_ties_go_to_even(engine, repeats):
    src, groups = np.tile(np.int8([1, 3, 5, -1, -3, -5]), repeats), repeats[1]
    options = {"weights_scale": 0.5, "dst_dtype": "int8", "groups": groups}
    check(np.tile([0, 2, 2, 0, -2, -2], repeats), src, ones(groups, 1, 1, dtype="int8"), **options)


def test_a_combined_scale_above_one(engine):
    src, weights = ones(1, 4, 4, 4, dtype="uint8"), np.full((2, 4, 2, 2), 3, "int8")
    scales = {"src_scale": 0.052, "weights_scale": 2.39, "dst_scale": 0.112}
    check(np.full((1, 2, 3, 3), 53), src, weights, dst_dtype="uint8", **scales)


def test_each_transposed_group_gets_its_own_bias(engine):
    options = {"bias": [10, 20, 30, 40, 50, 60], "groups": 2, "stride": 2}
    expected = per_channel([12, 22, 32, 42, 52, 62], 6, 6)
    check(expected, ones(1, 4, 3, 3), ones(4, 3, 2, 2), Transposed, **options)


def test_uneven_padding_trims_without_shifting(engine):
    src, weights = f32([1, 2, 3], 1, 1, 3), f32([1, 10, 100, 1000], 1, 1, 4)
    check([[[10, 102, 1020, 203, 2030]]], src, weights, Transposed, stride=2, padding=((1, 2),))


@pytest.mark.shapes
@pytest.mark.many_kernels
def test_an_inverse_stft(engine):
    src, weights = normal(1, 1026, 224), normal(1026, 1, 1024) / 64
    frames = src[0].T.astype("float64") @ weights[:, 0]
    expected = np.zeros((1, 1, 58112))
    for index, frame in enumerate(frames):
        expected[0, 0, 256 * index :][:1024] += frame
    plan = pdx.plan_conv_transpose(src, weights, stride=256)
    assert_close(plan(src), expected)
    assert plan.impl != "reference:numpy"
    for verdict in plan.explain().verdicts:
        if all(reason.kind == "heuristic" for reason in verdict.reasons):
            assert_close(pdx.conv_transpose(src, weights, stride=256, impl=verdict.impl), expected)
    for length in (1, 37):
        part = src[..., :length]
        expected = oracle.conv_transpose(part, weights.swapaxes(0, 1), stride=(256,))
        assert_close(plan.for_shape(part.shape)(part), expected)


@pytest.mark.many_kernels
def test_same_padding_never_crops(engine):
    src = f32(range(1, 17), 1, 1, 4, 4)
    check([[[[1, 3], [9, 11]]]], src, ones(1, 1, 1, 1), stride=2, padding="same")


@pytest.mark.many_kernels
def test_same_padding_counts_the_dilation(engine):
    rows, columns = ([2, 2] + [3] * (size - 4) + [2, 2] for size in (22, 27))
    expected = np.broadcast_to(4 * np.outer(rows, columns), (1, 4, 22, 27))
    check(expected, ones(1, 4, 22, 27), ones(4, 4, 3, 3), dilation=2, padding="same")


def test_depthwise_with_two_filters_a_channel(engine):
    src = f32([1, 10, 100], 1, 3, 1, 1) * ones(5, 5)
    weights = f32(range(1, 7), 6, 1, 1, 1) * ones(3, 3)
    check(per_channel([9, 18, 270, 360, 4500, 5400], 3, 3), src, weights, groups=3)


@pytest.mark.many_kernels
def test_a_views_steps_and_offset_both_count(engine):
    w = f32(range(144), 3, 3, 4, 4)
    check(per_channel([252, 828, 1404], 1, 1), ones(1, 3, 2, 2), w[:, :, ::2, ::2])
    check(per_channel([828, 1404], 1, 1), ones(1, 3, 2, 2), w[1:, :, ::2, ::2])


@pytest.mark.many_kernels
def test_negative_strides(engine):
    check([[[45, 34, 23, 12]]], f32(range(1, 6), 1, 1, 5)[..., ::-1], f32([1, 10], 1, 1, 2))


def test_a_long_filter_does_not_spread_a_nan(engine):
    src, weights = normal(1, 1, 1000), ones(1, 1, 200) * 0.005
    expected = np.correlate(src[0, 0].astype("float64"), weights[0, 0])
    src[..., 100] = expected[:101] = np.nan
    check([[expected]], src, weights)


def test_a_float16_sum_does_not_stick_at_2048(engine):
    src, weights = ones(1, 512, 3, 3, dtype="float16"), ones(8, 512, 3, 3, dtype="float16")
    check(np.full((1, 8, 1, 1), 4608), src, weights)


def test_a_fused_relu_keeps_a_nan(engine):
    check([[[0, np.nan, 2]]], f32([-1, np.nan, 2], 1, 1, 3), ones(1, 1, 1), post_ops=["relu"])


@pytest.mark.many_kernels
def test_weights_changed_in_place_are_packed_again(engine):
    src, weights, expected = ones(1, 16, 8, 8), ones(16, 16, 3, 3), np.full((1, 16, 6, 6), 144)
    check(expected, src, weights)
    weights[5, 7, 1, 1], expected[:, 5] = 3, 146
    check(expected, src, weights)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_empty_batch(engine, threads):
    check(np.empty((0, 3, 9, 9)), ones(0, 1, 10, 10), ones(3, 1, 2, 2), threads=threads)


def test_a_refusal_has_the_failed_conditions_in_its_message():
    src, weights = ones(1, 16, 20, 20), ones(16, 16, 7, 7)
    with pytest.raises(pdx.Unimplemented) as refusal:
        pdx.conv(src, weights, stride=3, algorithm="winograd", heuristics="acl")
    found = reasons(refusal.value.report, "winograd:numpy")
    assert found["acl_kernel"].message in str(refusal.value)
    assert found["acl_strides"].message in str(refusal.value)
    check(np.full((1, 16, 5, 5), 784), src, weights, stride=3)
