"""The convolutions and matmuls of an ONNX model. Only its shapes are read, and nothing is run."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import, unused-ignore]

from primdispatch.desc import checks
from primdispatch.desc.conv import ConvDesc, DeconvDesc, output_size, transposed_size
from primdispatch.desc.matmul import MatmulDesc, product_shape
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.operation import Desc
from primdispatch.desc.tags import MAX_DIMS
from primdispatch.errors import InvalidArguments
from primdispatch.formats import requests
from primdispatch.formats.requests import Options, Place, Reading, Request
from primdispatch.onnx import many_axes
from primdispatch.onnx.window import window_of

MAX_BYTES = 2 << 30  # protobuf's own limit; weights in external files are never opened

_TYPES = {"DOUBLE": "f64", "FLOAT": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16"}
_BYTES = {"INT8": "s8", "UINT8": "u8"}
_FLOAT = ("src", "wei", "bias")
_INTEGER = ("src", "wei", "src_zero", "wei_zero")
_QLINEAR = ("src", "src_scale", "src_zero", "wei", "wei_scale", "wei_zero", "dst_scale", "dst_zero")
_INPUTS = {
    "Conv": _FLOAT,
    "ConvTranspose": _FLOAT,
    "ConvInteger": _INTEGER,
    "QLinearConv": (*_QLINEAR, "bias"),
    "MatMul": _FLOAT[:2],
    "MatMulInteger": _INTEGER,
    "QLinearMatMul": _QLINEAR,
}


class _Value(NamedTuple):
    element_type: int
    shape: tuple[int, ...] | None  # None unless all of it is known


def read_model(file: str, flags: Options, shapes: Sequence[str]) -> Reading:
    """`flags` replace what the model says. `shapes` are the values of --shape."""
    overrides = {name: value for name, value in flags.items() if name not in ("driver", "mb")}
    reading = Reading()
    try:
        with requests.opened(file, MAX_BYTES) as stream:
            content = stream.buffer.read(os.fstat(stream.fileno()).st_size)
        model = onnx.load_model_from_string(content)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        _fix_inputs(model.graph, shapes, flags.get("mb"))
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except InvalidArguments:
        raise
    except (
        DecodeError,
        RuntimeError,
        ValueError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InvalidArguments(f"{file} is not a sound ONNX model: {error}") from None
    for node, values, variables in _nodes(graph, {}, set()):
        place = Place(file, node=f"{node.op_type} {node.name or ''.join(map(str, node.output))}")
        try:
            desc, options = _problem(node, values, variables)
        except InvalidArguments as error:
            reading.reject(place, str(error))
        else:
            reading.add(Request(desc, requests.updated(options, overrides), place))
    return reading


def _fix_inputs(graph: Any, shapes: Sequence[str], batch: str | None) -> None:
    """Give the open sizes their values: those of --shape, and else the batch for a first axis."""
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {v.name: v.type.tensor_type.shape.dim for v in graph.input if v.name not in constants}
    named: dict[str, int] = {}

    def fix(dim: Any, size: int) -> None:
        dim.dim_value = named.setdefault(dim.dim_param, size) if dim.dim_param else size

    for text in shapes:
        name, _, dims = text.rpartition(":")
        if name not in inputs or not re.fullmatch(r"[1-9][0-9]{0,11}(x[1-9][0-9]{0,11})*", dims):
            raise InvalidArguments(
                f"--shape takes INPUT:DIMS, such as image:1x3x224x224, got {checks.shown(text)}; "
                f"the inputs are {checks.shown(list(inputs))}"
            )
        sizes, declared = [int(size) for size in dims.split("x")], inputs[name]
        if not declared:
            declared.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
        was = "x".join(str(dim.dim_param or dim.dim_value or "?") for dim in declared)
        for dim, size in zip(declared, sizes, strict=False):
            if dim.dim_value <= 0:
                fix(dim, size)
        if [dim.dim_value for dim in declared] != sizes:
            raise InvalidArguments(f"--shape {checks.shown(text)} does not suit the model's {was}")
    if batch and not re.fullmatch(r"[0-9]{1,12}", batch):
        raise InvalidArguments(f"--mb takes one size with a model, got {checks.shown(batch)}")
    for declared in inputs.values():
        if declared and declared[0].dim_value <= 0:
            fix(declared[0], int(batch or 0) or 1)
    for declared in inputs.values():
        for dim in declared:
            if dim.dim_param in named:
                fix(dim, 0)
    batches = {declared[0].dim_value for declared in inputs.values() if declared}
    if int(batch or 0) not in (0, *batches):
        raise InvalidArguments(f"--mb cannot be {batch}: the batch of this model is fixed")


def _nodes(
    graph: Any, outer: Mapping[str, _Value], variables: set[str]
) -> Iterator[tuple[Any, Mapping[str, _Value], set[str]]]:
    """Ours, in branches and loops too, with the tensors in scope and those that inputs affect."""
    values = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in tensor.shape.dim)
        is_known = tensor.HasField("shape") and all(size > 0 for size in shape)
        values[value.name] = _Value(tensor.elem_type, shape if is_known else None)
    constants = {t.name: _Value(t.data_type, tuple(t.dims)) for t in graph.initializer}
    values |= constants
    variables |= {value.name for value in graph.input} - constants.keys()
    for node in graph.node:
        if node.op_type in _INPUTS and node.domain in ("", "ai.onnx"):
            yield node, values, variables
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            yield from _nodes(body, values, variables)
        if bodies or not variables.isdisjoint(node.input):
            variables.update(filter(None, node.output))


def _problem(node: Any, values: Mapping[str, _Value], variables: set[str]) -> tuple[Desc, Options]:
    names = {
        role: name for role, name in zip(_INPUTS[node.op_type], node.input, strict=False) if name
    }

    def shape(role: str) -> tuple[int, ...]:
        name = names.get(role, role)
        if name not in values or (known := values[name].shape) is None:
            raise InvalidArguments(
                f"the shape of {checks.shown(name)} is unknown; if the model's inputs have open "
                "sizes, give --shape INPUT:DIMS"
            )
        return known

    def dtype(role: str) -> str:
        known = _TYPES if "src_zero" not in _INPUTS[node.op_type] else _BYTES
        found = values.get(names.get(role, ""), _Value(0, None)).element_type
        for name, ours in known.items():
            if found == getattr(onnx.TensorProto, name):
                return ours
        raise InvalidArguments(f"the type of {role} must be one of {', '.join(known.values())}")

    def masks(suffix: str) -> str:
        roles = (role for role in names if role.endswith(suffix))
        return "+".join(
            f"{r[:3]}:{'per_oc' if math.prod(shape(r)) > 1 else 'common'}" for r in roles
        )

    desc = (
        _matmul(shape("src"), shape("wei"))
        if "MatMul" in node.op_type
        else _window(node, shape("src"), shape("wei"))
    )
    src_type = dtype("src")
    sums_type = src_type if src_type in _TYPES.values() else "s32"
    dst_type = dtype("dst_zero") if "dst_zero" in names else sums_type
    return desc, {
        "dt": f"{src_type}:{dtype('wei')}:{dst_type}",
        "bia-dt": sums_type if "bias" in names else "",
        "wtag": "abx" if names["wei"] in variables else "any",  # then each call packs them
        "attr-scales": masks("_scale"),
        "attr-zero-points": masks("_zero"),
    }


def _matmul(a: tuple[int, ...], b: tuple[int, ...]) -> Desc:
    if not (a and b):
        raise InvalidArguments("a scalar is no matrix")
    b += (1,) * (len(b) == 1)
    a, b = ((1,) * (max(len(a), len(b)) - len(dims)) + dims for dims in (a, b))
    if len(a) > MAX_DIMS:
        a, b = many_axes.stacked_shapes(a, b)
    return MatmulDesc(MemoryDesc(a), MemoryDesc(b), MemoryDesc(product_shape(a, b)))


def _window(node: Any, src: tuple[int, ...], weights: tuple[int, ...]) -> Desc:
    attributes = {
        each.name: list(each.ints) or each.s.decode(errors="replace") or each.i
        for each in node.attribute
    }
    transposed = node.op_type == "ConvTranspose"
    window = window_of(attributes, src, weights, transposed)
    while len(src) - 2 > many_axes.MAX_SPATIAL_AXES:
        src, weights, window = many_axes.without_first_axis(src, weights, window, transposed)
    groups, strides, dilation = window["groups"], window["stride"], window["dilation"]
    if weights[0] % groups:
        raise InvalidArguments(f"group={groups} does not divide the weights {weights}")
    channels, kernel = (weights[0] // groups, weights[1]), weights[2:]
    oc, ic = reversed(channels) if transposed else channels
    size = transposed_size if transposed else output_size
    out_size = map(size, src[2:], kernel, strides, dilation, map(sum, window["padding"]))
    return (DeconvDesc if transposed else ConvDesc)(
        MemoryDesc(src),
        MemoryDesc((groups,) * (groups > 1) + (oc, ic, *kernel)),
        MemoryDesc((src[0], groups * oc, *out_size)),
        None,
        strides,
        [step - 1 for step in dilation],
        [before for before, _ in window["padding"]],
        [after for _, after in window["padding"]],
    )
