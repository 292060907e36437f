"""The descriptor API: explain a descriptor, or build a primitive from it and execute that."""

from typing import Any

import numpy as np

from primdispatch.api.inputs import as_array, as_output
from primdispatch.api.memory import Memory, logical, stored_view
from primdispatch.api.operands import binaries, fitted, operand_arrays
from primdispatch.arrays.blocked import BlockedData, Data, data_view
from primdispatch.core.problem import Usage
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import MemoryDesc, format_of, packed_desc, packing_of
from primdispatch.dispatch import primitive, verbose
from primdispatch.dispatch.report import Report
from primdispatch.errors import InvalidArguments


def _checked(desc: ConvDesc, attr: Attr | None) -> tuple[ConvDesc, Attr, Usage]:
    attr = Attr() if attr is None else attr
    checks.instance("desc", desc, ConvDesc)
    checks.instance("attr", attr, Attr)
    return desc, attr, Usage()


def explain(desc: ConvDesc, attr: Attr | None = None) -> Report:
    """Ask every implementation about a problem. It needs no data.

    It compiles and runs nothing, unless `heuristics="measure"` has to time the candidates.

    >>> desc = ConvDesc.parse("ic64ih224oc64kh3ph1", tag="nhwc")
    >>> explain(desc, Attr(heuristics="acl", threads=32, max_isa="numpy")).chosen
    'indirect_gemm:numpy'
    """
    return primitive.explain(*_checked(desc, attr))


class Convolution:
    """The implementation chosen for a descriptor, ready to execute. It holds no weights.

    `src_desc`, `weights_desc`, `bias_desc` and `dst_desc` are the descriptor's, with `any`
    resolved.
    """

    def __init__(self, desc: ConvDesc, attr: Attr | None = None) -> None:
        built = primitive.primitive_for(*_checked(desc, attr))
        self._execution = execution = built.execution
        self._binaries = binaries(built.report.attr.post_ops)
        self._run = verbose.timed(
            execution.run_unpacked if format_of(desc.weights) else execution.run, built.report
        )
        self.impl: str = built.impl
        self.report: Report = built.report
        self.scratch_bytes: int = execution.scratch_bytes
        self.src_desc = _resolved(desc.src, execution.problem.src.tag)
        self.dst_desc = _resolved(desc.dst, execution.problem.dst.tag)
        self.bias_desc = _resolved(desc.bias, "x") if desc.bias else None
        self.weights_desc = desc.weights
        if not format_of(desc.weights):
            self.weights_desc = packed_desc(desc.weights, execution.conf.packing)

    def execute(
        self, src: Any, weights: Any, bias: Any = None, dst: Any = None, operands: Any = ()
    ) -> Any:
        """Fill `dst` and return it. Each tensor is a `Memory`, or an array if its tag is plain.

        An operand broadcasts to the result in logical order: (n, c, *spatial).
        """
        if dst is None:
            raise InvalidArguments("dst is missing: pass Memory(primitive.dst_desc) or an array")
        if (bias is None) != (self.bias_desc is None):
            has = "has one" if bias is None else "has none"
            raise InvalidArguments(f"bias is {checks.shown(bias)}, but the descriptor {has}")
        source = _data(self.src_desc, _stored("src", self.src_desc, src))
        target = as_output("dst", _stored("dst", self.dst_desc, dst))
        kernel = _stored("weights", self.weights_desc, weights)
        if not packing_of(self.weights_desc):
            kernel = logical("weights", self.weights_desc, kernel)
            kernel = kernel.reshape(self._execution.conf.packing.shape)
        if self.bias_desc:
            bias = logical("bias", self.bias_desc, _stored("bias", self.bias_desc, bias))
        arrays = operand_arrays(operands, self._binaries, _logical_operand)
        views = [data_view(a) for a in fitted(arrays, self._binaries, self.dst_desc.dims)]
        self._run(source, kernel, bias, _data(self.dst_desc, target), views)
        return dst

    def __repr__(self) -> str:
        return f"<Convolution {self.report.problem} on {self.impl}>"


def _resolved(desc: MemoryDesc, tag: str) -> MemoryDesc:
    return desc if format_of(desc) else MemoryDesc(desc.dims, desc.dtype, tag)


def _stored(name: str, desc: MemoryDesc, value: Any) -> Array:
    if isinstance(value, Memory):
        if value.desc != desc:
            raise InvalidArguments(
                f"{name} is a {value.desc}, but this primitive takes its own {desc}; "
                f"convert it with reorder({name}, primitive.{name}_desc)"
            )
        return np.asarray(value)
    layout = format_of(desc)
    if layout is None or layout.blocks:
        raise InvalidArguments(
            f"{name} must be a Memory, since its tag is {desc.tag}; "
            f"make one with reorder(memory, primitive.{name}_desc)"
        )
    if name == "dst":
        return stored_view(name, desc, as_output(name, value))
    return stored_view(name, desc, as_array(name, value, detach=name != "src"))


def _data(desc: MemoryDesc, stored: Array) -> Data:
    layout = format_of(desc)
    if layout and layout.blocks:
        return BlockedData(stored, layout, desc.dims)
    return data_view(logical("data", desc, stored))


def _logical_operand(name: str, value: Any) -> Array:
    if isinstance(value, Memory):
        return logical(name, value.desc, np.asarray(value))
    return as_array(name, value, detach=True)
