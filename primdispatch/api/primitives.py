"""The descriptor API: explain a descriptor, or build a primitive from it and execute that."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from primdispatch.api.inputs import as_array, as_output
from primdispatch.api.memory import Memory, logical, stored_view, write_logical
from primdispatch.api.operands import binaries, fitted, operand_arrays
from primdispatch.arrays.blocked import BlockedData, Data, data_view
from primdispatch.arrays.direct import bias_gradient
from primdispatch.arrays.folding import Folding
from primdispatch.core.problem import Usage
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc, DeconvDesc
from primdispatch.desc.dtypes import Array
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.memory import MemoryDesc, format_of, packed_desc, packing_of
from primdispatch.desc.operation import Desc, is_reversed
from primdispatch.dispatch import primitive, verbose
from primdispatch.dispatch.report import Report
from primdispatch.errors import InvalidArguments


def _checked(desc: Desc, attr: Attr | None) -> tuple[Desc, Attr, Usage]:
    attr = Attr() if attr is None else attr
    if not isinstance(desc, Desc):
        raise InvalidArguments(
            f"desc must be a ConvDesc, DeconvDesc or MatmulDesc, got {checks.shown(desc)}"
        )
    checks.instance("attr", attr, Attr)
    return desc, attr, Usage()


def explain(desc: Desc, attr: Attr | None = None) -> Report:
    """Ask every implementation about a problem. It needs no data.

    It compiles and runs nothing, unless `heuristics="measure"` has to time the candidates.

    >>> desc = ConvDesc.parse("ic64ih224oc64kh3ph1", tag="nhwc")
    >>> explain(desc, Attr(heuristics="acl", threads=32, max_isa="numpy")).chosen
    'indirect_gemm:numpy'
    """
    return primitive.explain(*_checked(desc, attr))


class _Primitive:
    """The implementation chosen for a descriptor, ready to execute. It holds no weights."""

    _takes: ClassVar[type]

    def __init__(self, desc: Desc, attr: Attr | None = None) -> None:
        checks.instance("desc", desc, self._takes)
        built = primitive.primitive_for(*_checked(desc, attr))
        self._execution = execution = built.execution
        self._binaries = binaries(built.report.attr.post_ops)
        self.impl: str = built.impl
        self.report: Report = built.report
        self.scratch_bytes: int = execution.scratch_bytes
        p = execution.problem
        src, dst = (p.dst, p.src) if is_reversed(desc) else (p.src, p.dst)
        self.src_desc, self.dst_desc = _resolved(desc.src, src.tag), _resolved(desc.dst, dst.tag)
        self.bias_desc = desc.bias and _resolved(
            desc.bias, "x" if len(desc.bias.dims) == 1 else "abx"
        )
        self.weights_desc = _resolved(desc.weights, "abx")
        run: Callable[..., Any] = execution.run_unpacked
        if p.reads_only:
            run = execution.weights_gradient
        elif not format_of(desc.weights):
            self.weights_desc, run = packed_desc(desc.weights, execution.packing), execution.run
        self._run = verbose.timed(run, built.report)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.report.problem} on {self.impl}>"

    def _tensors(self, given: dict[str, Any], inputs: str, outputs: str) -> dict[str, Array]:
        """The stored arrays of the tensors that this kind of propagation reads and writes."""
        found = {}
        for name, value in given.items():
            desc = getattr(self, f"{name.removeprefix('diff_')}_desc")
            is_output = name in outputs.split()
            if desc is None or not (is_output or name in inputs.split()):
                if value is not None:
                    cause = "the descriptor has none" if desc is None else "it is not used"
                    raise InvalidArguments(f"{name} is {checks.shown(value)}, but {cause}")
            elif value is None:
                raise InvalidArguments(
                    f"{name} is missing, but the descriptor has one: pass an array, or "
                    f"Memory(primitive.{name}_desc)"
                )
            else:
                found[name] = _stored(name, desc, value, is_output)
        return found

    def _weights(self, stored: Array) -> Array:
        is_packed = packing_of(self.weights_desc)
        return stored if is_packed else logical("weights", self.weights_desc, stored)

    def _bias(self, tensors: dict[str, Array]) -> Array | None:
        if self.bias_desc is None or "bias" not in tensors:
            return None
        return logical("bias", self.bias_desc, tensors["bias"])

    def _operands(self, operands: Any, result: MemoryDesc) -> list[Array]:
        arrays = operand_arrays(operands, self._binaries, _logical_operand)
        return fitted(arrays, self._binaries, result.dims)


class _WindowPrimitive(_Primitive):
    def __init__(self, desc: ConvDesc | DeconvDesc, attr: Attr | None = None) -> None:
        super().__init__(desc, attr)
        self.diff_src_desc, self.diff_dst_desc = self.src_desc, self.dst_desc
        self.diff_weights_desc, self.diff_bias_desc = self.weights_desc, self.bias_desc

    def execute(
        self,
        src: Any = None,
        weights: Any = None,
        bias: Any = None,
        dst: Any = None,
        operands: Any = (),
        *,
        diff_src: Any = None,
        diff_dst: Any = None,
        diff_weights: Any = None,
        diff_bias: Any = None,
    ) -> Any:
        """Fill `dst`, `diff_src`, or `diff_weights` and `diff_bias`, and return the first of them.

        Each tensor is a `Memory`, or an array if its tag is plain. An operand broadcasts to the
        result in logical order: (n, c, *spatial).
        """
        given = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        given |= {"diff_src": diff_src, "diff_dst": diff_dst}
        given |= {"diff_weights": diff_weights, "diff_bias": diff_bias}
        prop_kind = self._execution.problem.prop_kind
        if prop_kind == "backward_weights":
            self._operands(operands, self.dst_desc)
            self._weights_gradient(self._tensors(given, "src diff_dst", "diff_weights diff_bias"))
            return diff_weights
        source, result, others = "src", "dst", "weights bias"
        descs = (self.src_desc, self.dst_desc)
        if prop_kind == "backward_data":
            source, result, others, descs = "diff_dst", "diff_src", "weights", descs[::-1]
        tensors = self._tensors(given, f"{source} {others}", result)
        self._run(
            _data(descs[0], tensors[source]),
            self._weights(tensors["weights"]),
            self._bias(tensors),
            _data(descs[1], tensors[result]),
            list(map(data_view, self._operands(operands, descs[1]))),
        )
        return given[result]

    def _weights_gradient(self, tensors: dict[str, Array]) -> None:
        src, diff_dst = (
            _data(self.src_desc, tensors["src"]),
            _data(self.dst_desc, tensors["diff_dst"]),
        )
        if is_reversed(self.report.desc):
            gradient = self._run(diff_dst, src).swapaxes(1, 2)
        else:
            gradient = self._run(src, diff_dst)
        if self.bias_desc:
            sums = bias_gradient(diff_dst[(slice(None),) * 4], tensors["diff_bias"].dtype)
            write_logical(self.bias_desc, tensors["diff_bias"], sums)
        write_logical(
            self.weights_desc, tensors["diff_weights"], gradient.reshape(self.weights_desc.dims)
        )


class Convolution(_WindowPrimitive):
    """The implementation chosen for a `ConvDesc`, ready to execute. It holds no weights.

    `src_desc`, `weights_desc`, `bias_desc` and `dst_desc` are the descriptor's, with `any`
    resolved. `diff_src_desc` and so on are the same.
    """

    _takes = ConvDesc


class Deconvolution(_WindowPrimitive):
    """Like `Convolution`, for a `DeconvDesc`."""

    _takes = DeconvDesc


class Matmul(_Primitive):
    """Like `Convolution`, for a `MatmulDesc`."""

    _takes = MatmulDesc

    def execute(
        self, src: Any, weights: Any, bias: Any = None, dst: Any = None, operands: Any = ()
    ) -> Any:
        """Fill `dst` and return it. Each tensor is a `Memory`, or an array if its tag is plain."""
        given = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        tensors = self._tensors(given, "src weights bias", "dst")
        folding, offsets = (
            Folding.of(self.dst_desc.dims, self.weights_desc.dims),
            self._bias(tensors),
        )
        result = logical("dst", self.dst_desc, tensors["dst"])
        target = folding.dst(result)
        self._run(
            folding.src(logical("src", self.src_desc, tensors["src"])),
            self._weights(tensors["weights"]),
            None if offsets is None else folding.operand(offsets),
            target,
            list(map(folding.operand, self._operands(operands, self.dst_desc))),
        )
        folding.write_back(target, result)
        return dst


def _resolved(desc: MemoryDesc, tag: str) -> MemoryDesc:
    return desc if format_of(desc) else MemoryDesc(desc.dims, desc.dtype, tag)


def _stored(name: str, desc: MemoryDesc, value: Any, is_output: bool) -> Array:
    if isinstance(value, Memory):
        if value.desc != desc:
            raise InvalidArguments(
                f"{name} is a {value.desc}, but this primitive takes its own {desc}; "
                f"convert it with reorder({name}, primitive.{name}_desc)"
            )
        return as_output(name, np.asarray(value)) if is_output else np.asarray(value)
    layout = format_of(desc)
    if layout is None or layout.blocks:
        raise InvalidArguments(
            f"{name} must be a Memory, since its tag is {desc.tag}; "
            f"make one with reorder(memory, primitive.{name}_desc)"
        )
    if is_output:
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
