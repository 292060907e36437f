"""ONNX's reference evaluator, with our operators in it. It needs the `onnx` extra."""

import copy
import os
from typing import Any

from primdispatch.desc.attr import attr_from_keywords
from primdispatch.errors import InvalidArguments
from primdispatch.onnx.nodes import OPERATORS

try:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun
except ImportError as error:
    raise ImportError(
        "primdispatch.onnx needs onnx: install primdispatch with its [onnx] extra"
    ) from error

__all__ = ["evaluator", "operators"]

_NODES_OWN = ("post_ops", "dst_dtype", "_scale", "_zero_point")


def evaluator(model: Any, **attr: Any) -> Any:
    """A `ReferenceEvaluator` of the model that uses `operators(**attr)` in all its parts.

    `model` is a `ModelProto`, its bytes or its path.
    """
    ours = operators(**attr)

    # It evaluates each local function with a new instance of its class, without `new_ops`.
    def start(self: Any, *arguments: Any, **options: Any) -> None:
        ReferenceEvaluator.__init__(self, *arguments, **options | {"new_ops": ours})

    kind = type("Evaluator", (ReferenceEvaluator,), {"__init__": start, "__module__": __name__})
    return kind(os.fspath(model) if isinstance(model, os.PathLike) else model)


def operators(**attr: Any) -> list[type]:
    """Conv, ConvTranspose, MatMul and their integer forms, for the evaluator's `new_ops`.

    `**attr` are the fields of `Attr` that steer the dispatch, such as `threads` and `impl`.
    """
    attr_from_keywords(attr)
    if fixed := [name for name in attr if name.endswith(_NODES_OWN)]:
        raise InvalidArguments(f"{fixed[0]} would change what the nodes compute")
    attr = copy.deepcopy(attr)

    def run(self: Any, *inputs: Any, **attributes: Any) -> tuple[Any]:
        node = self.onnx_node
        try:
            return (OPERATORS[node.op_type](attributes, attr, *inputs),)
        except InvalidArguments as error:
            raise InvalidArguments(
                f"{node.op_type} {node.name or node.output[0]}: {error}"
            ) from None

    # The evaluator knows an operator by the name of its class.
    return [type(name, (OpRun,), {"_run": run, "__module__": __name__}) for name in OPERATORS]
