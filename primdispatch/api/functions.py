"""The one-call functions. They pack the weights on each call."""

from typing import Any

from primdispatch.api.describe import Options
from primdispatch.api.once import run_once
from primdispatch.api.operands import NO_OPERANDS


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    operands: Any = NO_OPERANDS,
    out: Any = None,
    **attr: Any,
) -> Any:
    """Cross-correlate `src` with `weights` over 1 to 3 spatial axes, with PyTorch's meanings.

    `src` is channels-first unless `layout` says otherwise, and may lack the batch axis.
    `**attr` are the fields of `Attr`. To run a layer many times, use `plan_conv`.

    >>> import numpy as np
    >>> conv(np.array([[1, 2, 3, 4]], "float32"), [[[1, 10]]], [-30], post_ops=["relu"]).tolist()
    [[0.0, 2.0, 13.0]]
    """
    keywords = {
        "stride": stride,
        "padding": padding,
        "padding_mode": padding_mode,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "weights_layout": weights_layout,
        "algorithm": algorithm,
    }
    options = Options("conv", keywords, attr)
    return run_once(("src", "weights"), src, weights, bias, options, operands, out)


def conv_transpose(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    operands: Any = NO_OPERANDS,
    out: Any = None,
    **attr: Any,
) -> Any:
    """The transpose of `conv`: each source cell adds a copy of the kernel to the result.

    `weights` are (ic, oc / groups, *kernel) by default, as in PyTorch. `padding` trims the result.

    >>> import numpy as np
    >>> conv_transpose(np.array([[1, 2]], "float32"), [[[1, 10, 100]]], stride=2).tolist()
    [[1.0, 10.0, 102.0, 20.0, 200.0]]
    """
    keywords = {
        "stride": stride,
        "padding": padding,
        "output_padding": output_padding,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "weights_layout": weights_layout,
        "algorithm": algorithm,
    }
    options = Options("conv_transpose", keywords, attr)
    return run_once(("src", "weights"), src, weights, bias, options, operands, out)


def matmul(
    a: Any, b: Any, bias: Any = None, *, operands: Any = NO_OPERANDS, out: Any = None, **attr: Any
) -> Any:
    """`a @ b + bias`, with `numpy.matmul`'s shapes. `a` is the source, and `b` the weights.

    >>> import numpy as np
    >>> matmul(np.array([200, 100], "uint8"), np.array([[1, 127], [2, 127]], "int8")).tolist()
    [400, 38100]
    """
    return run_once(("a", "b"), a, b, bias, Options("matmul", {}, attr), operands, out)
