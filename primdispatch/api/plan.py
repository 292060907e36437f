"""Plans: a primitive plus its packed weights."""

import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from primdispatch.api import stored_plan
from primdispatch.api.call import Call, per_call_values, placeholders
from primdispatch.api.describe import Form, Options, Request, attr_of
from primdispatch.api.inputs import expect
from primdispatch.api.operands import NO_OPERANDS, operand_arrays
from primdispatch.api.placement import as_source, returned
from primdispatch.api.types import largest, magnitudes
from primdispatch.desc import checks
from primdispatch.desc.dtypes import NUMPY_DTYPES, Array
from primdispatch.desc.memory import Packing
from primdispatch.dispatch import verbose
from primdispatch.dispatch.constants import Values
from primdispatch.dispatch.report import Report
from primdispatch.errors import InvalidArguments


@attrs.frozen(eq=False)
class Layer:
    """What a plan shares with those that are made from it. It owns its arrays."""

    weights: Array
    bias: Array | None
    packed: weakref.WeakValueDictionary[Packing, Array] = attrs.Factory(weakref.WeakValueDictionary)


class Plan:
    """An operation with its implementation chosen, its code compiled and its weights packed.

    `plan_conv`, `plan_conv_transpose` and `plan_matmul` make one. It keeps a copy of the weights,
    many threads may call it at once, and it can be pickled.
    """

    def __init__(
        self,
        source: Form,
        layer: Layer,
        options: Options,
        wide_operands: bool = False,
        huge_src: bool = False,
    ) -> None:
        bias = None if layer.bias is None else Form.of(layer.bias)
        sizes = by_type = magnitudes(source.dtype, layer.weights, layer.bias)
        if by_type and not huge_src:  # most wide integers are small; each call looks
            sizes = by_type.within_f64()
        self._largest_src = sizes.src if sizes and sizes != by_type else None
        request = Request(source, Form.of(layer.weights), bias, options, None, sizes, wide_operands)
        self._layer, self._call = layer, Call(request)
        call, execution = self._call, self._call.execution
        # They are valid by now, but the caller may change its lists and arrays later.
        attr = attrs.asdict(attr_of(request), recurse=False)
        self._options = Options(options.operation, copy.deepcopy(options.keywords), attr)

        packed = layer.packed.get(execution.packing)
        if packed is None:
            packed = execution.pack(call.weights_view(layer.weights))
            layer.packed[execution.packing] = packed
        self._packed, self._bias = packed, execution.keep(call.bias_view(layer.bias))
        self._run = verbose.timed(execution.run, self.explain())
        self._variants: dict[Hashable, Plan] = {}

        # After a large layer the interpreter is cold, and each check costs microseconds.
        self._shortcut = None
        if verbose.level() < 2 and self._largest_src is None:
            self._shortcut = execution.shortcut(packed, self._bias, call.views.src, call.views.dst)
        self._usual_src, self._usual_out = tuple(source), self._like_result(self.out_dtype)
        self._steps = [step for step in execution.problem.operand_steps if not step.constant]
        self._usual_operands = list(map(self._usual_operand, range(len(self._steps))))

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
        shape, dtype = checks.integers("shape", shape, least=0), self._call.request.src.dtype
        source = Form(shape, dtype, self._call.dense_strides(shape, dtype))
        return Plan(source, self._layer, self._options)

    def __call__(
        self, src: Any, out: Any = None, operands: Any = NO_OPERANDS, **quantisation: Any
    ) -> Any:
        """Run on `src`, which has the planned shape and type, and any strides.

        `src_scale`, `src_zero_point`, `dst_scale` and `dst_zero_point` replace the planned values
        for this call.
        """
        if (
            self._shortcut
            and type(src) is np.ndarray
            and (src.shape, src.dtype, src.strides) == self._usual_src
            and not quantisation
            and (
                out is None
                or (
                    type(out) is np.ndarray
                    and (out.shape, out.dtype, out.strides) == self._usual_out
                    and out.flags.writeable
                    and not np.may_share_memory(src, out)
                )
            )
            and ((operands is NO_OPERANDS and not self._steps) or self._are_usual(operands, out))
        ):
            result = self._call.output(None) if out is None else out
            self._shortcut(src, result, *operands)
            return result

        call, source = self._call, as_source("src", src, self._call.engine)
        expect("src", source, call.request.src.shape, call.request.src.dtype)
        arrays = operand_arrays(operands, call.binaries, call.as_operand)
        views, values = call.operand_views(arrays), per_call_values(quantisation)
        call.check_zero_points(values)
        plan, result = self._variant(source, arrays, values), call.output(out, source)
        target = call.views.dst(result)
        plan._run(call.views.src(source), plan._packed, plan._bias, target, views, values)
        call.views.write_back(target, result)
        return returned(result, src, out)

    def __repr__(self) -> str:
        return f"<Plan {self.explain().problem} on {self.impl}>"

    def __reduce__(self) -> tuple[Any, ...]:
        layer, source = self._layer, self._call.request.src
        return restore, (stored_plan.write(source, layer.weights, layer.bias, self._options),)

    def _like_result(self, dtype: np.dtype[Any]) -> tuple[Any, ...]:
        return self.out_shape, dtype, self._call.dense_strides(self.out_shape, dtype)

    def _usual_operand(self, index: int) -> tuple[Any, ...] | None:
        step, shape = self._steps[index], self._call.binaries[index].shape
        p, declared = self._call.execution.problem, self._call.binaries[index].dtype
        if declared not in (None, step.dtype or p.step_dtype):
            return None
        if step.dtype:
            return (
                self._like_result(NUMPY_DTYPES[step.dtype])
                if shape in (None, self.out_shape)
                else None
            )
        dense = np.empty(shape or (), NUMPY_DTYPES[p.step_dtype])
        return dense.shape, dense.dtype, dense.strides

    def _are_usual(self, operands: Any, out: Array | None) -> bool:
        if type(operands) not in (tuple, list) or len(operands) != len(self._steps):
            return False
        for array, usual in zip(operands, self._usual_operands, strict=True):
            if type(array) is not np.ndarray or (array.shape, array.dtype, array.strides) != usual:
                return False
            if out is not None and np.may_share_memory(array, out):
                return False
        return True

    def _variant(self, src: Array, operands: Sequence[Array], values: Values) -> "Plan":
        """This plan, unless a call brings what its kernel has no room for.

        That is a scale or a zero point that was not planned, an operand that its expected
        narrow type could not hold, or integers too large for f64 sums.
        """
        unplanned = {
            name: value for name, value in values.items() if self._options.attr[name] is None
        }
        wide = self._call.execution.problem.step_dtype
        is_wide = any(
            step.dtype not in (None, wide) and array.dtype != NUMPY_DTYPES[step.dtype or wide]
            for step, array in zip(self._steps, operands, strict=True)
        )
        is_huge = self._largest_src is not None and largest(src) > self._largest_src
        if not (unplanned or is_wide or is_huge):
            return self
        key = (frozenset(unplanned), is_wide, is_huge)
        if key not in self._variants:
            options = self._options._replace(attr={**self._options.attr, **placeholders(unplanned)})
            variant = Plan(self._call.request.src, self._layer, options, is_wide, is_huge)
            if variant.out_dtype != self.out_dtype:
                raise InvalidArguments(
                    f"src_scale would turn this plan's {self.out_dtype} result into "
                    f"{variant.out_dtype}: give one when planning, or a dst_dtype"
                )
            self._variants[key] = variant
        return self._variants[key]


def restore(record: dict[str, Any]) -> Plan:
    """Stored pickles name this function, so it must keep its name and its module."""
    source, weights, bias, options = stored_plan.read(record)
    return Plan(source, Layer(weights, bias), options)
