"""The functions that make plans. Only the shape, type and strides of the source are read."""

from typing import Any

from primdispatch.api.describe import Form, Options
from primdispatch.api.placement import ANYWHERE, as_operand, as_source, following
from primdispatch.api.plan import Layer, Plan
from primdispatch.gpu.arrays import on_host


def plan_conv(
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
    **attr: Any,
) -> Plan:
    """Choose, compile and pack once, for many calls. The arguments are those of `conv`.

    >>> import numpy as np
    >>> signal = np.array([[1, 2, 3, 4]], "float32")
    >>> difference = plan_conv(signal, [[[-1, 1]]], padding="same")
    >>> difference(signal * 2).tolist()
    [[2.0, 2.0, 2.0, -8.0]]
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
    return _plan(("src", "weights"), src, weights, bias, Options("conv", keywords, attr))


def plan_conv_transpose(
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
    **attr: Any,
) -> Plan:
    """A plan for `conv_transpose`."""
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
    return _plan(("src", "weights"), src, weights, bias, Options("conv_transpose", keywords, attr))


def plan_matmul(a: Any, b: Any, bias: Any = None, **attr: Any) -> Plan:
    """A plan for `matmul`, with `b` as its weights."""
    return _plan(("a", "b"), a, b, bias, Options("matmul", {}, attr))


def _plan(names: tuple[str, str], src: Any, weights: Any, bias: Any, options: Options) -> Plan:
    source = as_source(names[0], src, ANYWHERE, detach=True)
    options = following(names[0], source, options)
    engine = options.attr.get("engine")
    layer = Layer(
        on_host(as_operand(names[1], weights, engine)).copy(order="K"),
        None if bias is None else on_host(as_operand("bias", bias, engine)).copy(),
    )
    return Plan(Form.of(source), layer, options)
