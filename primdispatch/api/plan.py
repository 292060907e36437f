"""Plans: a primitive plus its packed weights."""

import copy
import weakref
from typing import Any

import numpy as np

from primdispatch.api.call import Call
from primdispatch.api.describe import Options, Source, describe
from primdispatch.api.inputs import as_array, as_tensor, expect, is_tensor
from primdispatch.api.operands import NO_OPERANDS, operand_arrays
from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.memory import Packing
from primdispatch.dispatch import verbose
from primdispatch.dispatch.report import Report


class _Layer:
    """What a plan shares with those that `for_shape` makes from it."""

    def __init__(self, weights: Array, bias: Array | None, options: Options) -> None:
        self.weights = weights.copy(order="K")
        self.bias = None if bias is None else bias.copy()
        self.options = options
        self.packed: weakref.WeakValueDictionary[Packing, Array] = weakref.WeakValueDictionary()


class Plan:
    """A convolution with its implementation chosen, its code compiled and its weights packed.

    `plan_conv` makes one. It keeps a copy of the weights, and many threads may call it at once.
    """

    def __init__(self, source: Source, layer: _Layer) -> None:
        description = describe(source, layer.weights, layer.bias, layer.options, operands=None)
        self._layer, self._call = layer, Call(source, description)
        execution = self._call.execution

        def cast(values: Array) -> Array:
            with np.errstate(all="ignore"):
                return values.astype(NUMPY_DTYPES[description.desc.weights.dtype], copy=False)

        packed = layer.packed.get(execution.conf.packing)
        if packed is None:
            packed = execution.pack(self._call.weights_view(cast(layer.weights)))
            layer.packed[execution.conf.packing] = packed
        self._packed = packed
        self._bias = None
        if layer.bias is not None:
            self._bias = cast(layer.bias).astype(execution.problem.arithmetic.dtype)
        self._run = verbose.timed(execution.run, self.explain())

        # After a large layer the interpreter is cold, and each check costs microseconds.
        self._shortcut = (
            execution.shortcut(packed, self._bias, self._call.data.view)
            if verbose.level() < 2
            else None
        )
        self._usual_src = tuple(source)
        out_strides = self._call.dense_strides(self.out_shape, self.out_dtype)
        self._usual_out = (self.out_shape, self.out_dtype, out_strides)

    @property
    def impl(self) -> str:
        """The chosen entry, such as "winograd:avx2"."""
        return self._call.primitive.impl

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._call.out_shape

    @property
    def out_dtype(self) -> np.dtype[Any]:
        return self._call.out_dtype

    def explain(self) -> Report:
        """Why this implementation was chosen, and the others were not."""
        return self._call.primitive.report

    def for_shape(self, shape: Any) -> "Plan":
        """The same layer for another source shape. It dispatches anew, and shares the weights."""
        shape, call = checks.integers("shape", shape, least=0), self._call
        strides = call.dense_strides(shape, call.source.dtype)
        return Plan(Source(shape, call.source.dtype, strides), self._layer)

    def __call__(self, src: Any, out: Any = None, operands: Any = NO_OPERANDS) -> Any:
        """Convolve `src`, which has the planned shape and type, and any strides."""
        if (
            self._shortcut
            and operands is NO_OPERANDS
            and type(src) is np.ndarray
            and (src.shape, src.dtype, src.strides) == self._usual_src
            and (
                out is None
                or (
                    type(out) is np.ndarray
                    and (out.shape, out.dtype, out.strides) == self._usual_out
                    and out.flags.writeable
                    and not np.may_share_memory(src, out)
                )
            )
        ):
            result = self._call.output(None) if out is None else out
            self._shortcut(src, result)
            return result

        call = self._call
        source = as_array("src", src)
        expect("src", source, call.source.shape, call.source.dtype)
        views = call.operand_views(operand_arrays(operands, call.binaries, as_operand))
        result = call.output(out)
        self._run(call.data.view(source), self._packed, self._bias, call.data.view(result), views)
        return returned(result, src, out)

    def __repr__(self) -> str:
        return f"<Plan {self.explain().problem} on {self.impl}>"


def as_operand(name: str, value: Any) -> Array:
    return as_array(name, value, detach=True)


def returned(result: Array, src: Any, out: Any) -> Any:
    if out is not None:
        return out
    return as_tensor(result) if is_tensor(src) else result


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

    Only the shape, type and strides of `src` are read.

    >>> signal = np.array([[1, 2, 3, 4]], "float32")
    >>> difference = plan_conv(signal, [[[-1, 1]]], padding="same")
    >>> difference(signal * 2).tolist()
    [[2.0, 2.0, 2.0, -8.0]]
    """
    source = as_array("src", src, detach=True)
    options = Options(
        stride, padding, padding_mode, dilation, groups, layout, weights_layout, algorithm, attr
    )
    layer = _Layer(
        as_operand("weights", weights),
        None if bias is None else as_operand("bias", bias),
        options,
    )
    plan = Plan(Source(source.shape, source.dtype, source.strides), layer)
    layer.options = copy.deepcopy(options)  # valid by now; the caller may change its lists later
    return plan
