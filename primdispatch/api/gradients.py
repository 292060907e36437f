"""The gradients of `conv`, on arrays. The keywords are those of the forward call."""

from typing import Any

import numpy as np

from primdispatch.api.describe import Options
from primdispatch.api.inputs import as_array, returned
from primdispatch.api.once import call_for, run_once
from primdispatch.api.operands import NO_OPERANDS
from primdispatch.arrays.direct import bias_gradient
from primdispatch.dispatch import verbose


def conv_backward_data(
    diff_dst: Any,
    weights: Any,
    src_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    operands: Any = NO_OPERANDS,
    out: Any = None,
    **attr: Any,
) -> Any:
    """The gradient with respect to `src`, given that with respect to the result.

    >>> conv_backward_data(np.array([[1, 2]], "float32"), [[[1, 10]]], (1, 5), stride=2).tolist()
    [[1.0, 10.0, 2.0, 20.0, 0.0]]
    """
    keywords = {
        "src_shape": src_shape,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "weights_layout": weights_layout,
        "algorithm": algorithm,
    }
    options = Options("conv_backward_data", keywords, attr)
    return run_once(("diff_dst", "weights"), diff_dst, weights, None, options, operands, out)


def conv_backward_weights(
    src: Any,
    diff_dst: Any,
    weights_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    **attr: Any,
) -> tuple[Any, Any]:
    """The gradients with respect to the weights and the bias, summed over the batch.

    >>> src, diff_dst = np.array([[1, 2, 3]], "float32"), np.array([[1, 10]], "float32")
    >>> [each.tolist() for each in conv_backward_weights(src, diff_dst, (1, 1, 2))]
    [[[[21.0, 32.0]]], [11.0]]
    """
    keywords = {
        "weights_shape": weights_shape,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "weights_layout": weights_layout,
        "algorithm": algorithm,
    }
    source, factors = as_array("src", src, detach=True), as_array("diff_dst", diff_dst)
    call = call_for(source, factors, None, Options("conv_backward_weights", keywords, attr), [])
    run = verbose.timed(call.execution.weights_gradient, call.primitive.report)
    factors = call.views.dst(factors)
    gradient = run(call.views.src(source), factors)
    diff_weights = gradient.reshape(call.out_shape)
    if not (view := call.views.weights(diff_weights)).flags.c_contiguous:  # another layout
        diff_weights = np.empty_like(diff_weights)
        call.views.weights(diff_weights)[...] = gradient.reshape(view.shape)
    diff_bias = bias_gradient(factors, gradient.dtype)
    return returned(diff_weights, src, None), returned(diff_bias, src, None)
