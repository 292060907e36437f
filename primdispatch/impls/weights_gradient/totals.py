"""The type that the gradient is summed in."""

from primdispatch.ops.convolution.gradient import WeightsGradient

SUBTOTAL_PIXELS = 256


def totals_dtype(p: WeightsGradient) -> str:
    """f64 where there are too many subtotals for a running sum in f32."""
    is_long = p.pixels > SUBTOTAL_PIXELS * p.arithmetic.longest_running_sum // 2
    return "f64" if is_long else p.arithmetic.name
