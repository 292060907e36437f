"""Inputs that broke other convolution libraries, on every entry that accepts them."""

import numpy as np
import pytest
from cases import RUNNABLE, assert_close, normal, reasons

import primdispatch as pdx


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def f32(values, *shape):
    return np.array(values, "float32").reshape(shape)


def check(expected, src, weights, **options):
    """Left to the library, and forced onto each entry. `expected` has the result's shape."""
    for entry in (None, *RUNNABLE):
        try:
            y = pdx.conv(src, weights, impl=entry, **options)
        except pdx.Unimplemented:
            assert entry not in (None, "reference:numpy")
        else:
            assert_close(y, np.asarray(expected, "float64"))


def per_channel(values, *size):
    return np.multiply.outer([values], np.ones(size))


def test_same_padding_never_crops():
    src = f32(range(1, 17), 1, 1, 4, 4)
    check([[[[1, 3], [9, 11]]]], src, ones(1, 1, 1, 1), stride=2, padding="same")


def test_same_padding_counts_the_dilation():
    rows, columns = ([2, 2] + [3] * (size - 4) + [2, 2] for size in (22, 27))
    expected = np.broadcast_to(4 * np.outer(rows, columns), (1, 4, 22, 27))
    check(expected, ones(1, 4, 22, 27), ones(4, 4, 3, 3), dilation=2, padding="same")


def test_depthwise_with_two_filters_a_channel():
    src = f32([1, 10, 100], 1, 3, 1, 1) * ones(5, 5)
    weights = f32(range(1, 7), 6, 1, 1, 1) * ones(3, 3)
    check(per_channel([9, 18, 270, 360, 4500, 5400], 3, 3), src, weights, groups=3)


def test_a_views_steps_and_offset_both_count():
    w = f32(range(144), 3, 3, 4, 4)
    check(per_channel([252, 828, 1404], 1, 1), ones(1, 3, 2, 2), w[:, :, ::2, ::2])
    check(per_channel([828, 1404], 1, 1), ones(1, 3, 2, 2), w[1:, :, ::2, ::2])


def test_negative_strides():
    check([[[45, 34, 23, 12]]], f32(range(1, 6), 1, 1, 5)[..., ::-1], f32([1, 10], 1, 1, 2))


def test_a_long_filter_does_not_spread_a_nan():
    src, weights = normal(1, 1, 1000), ones(1, 1, 200) * 0.005
    expected = np.correlate(src[0, 0].astype("float64"), weights[0, 0])
    src[..., 100] = expected[:101] = np.nan
    check([[expected]], src, weights)


def test_a_float16_sum_does_not_stick_at_2048():
    src, weights = ones(1, 512, 3, 3, dtype="float16"), ones(8, 512, 3, 3, dtype="float16")
    check(np.full((1, 8, 1, 1), 4608), src, weights)


def test_a_fused_relu_keeps_a_nan():
    check([[[0, np.nan, 2]]], f32([-1, np.nan, 2], 1, 1, 3), ones(1, 1, 1), post_ops=["relu"])


def test_weights_changed_in_place_are_packed_again():
    src, weights, expected = ones(1, 16, 8, 8), ones(16, 16, 3, 3), np.full((1, 16, 6, 6), 144)
    check(expected, src, weights)
    weights[5, 7, 1, 1], expected[:, 5] = 3, 146
    check(expected, src, weights)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_empty_batch(threads):
    check(np.empty((0, 3, 9, 9)), ones(0, 1, 10, 10), ones(3, 1, 2, 2), threads=threads)


def test_a_refusal_has_the_failed_conditions_in_its_message():
    src, weights = ones(1, 16, 20, 20), ones(16, 16, 7, 7)
    with pytest.raises(pdx.Unimplemented) as refusal:
        pdx.conv(src, weights, stride=3, algorithm="winograd")
    found = reasons(refusal.value.report, "winograd:numpy")
    assert found["kernel"].message in str(refusal.value)
    assert found["strides"].message in str(refusal.value)
    check(np.full((1, 16, 5, 5), 784), src, weights, stride=3)
