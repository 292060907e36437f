"""Operators for `onnx.reference.ReferenceEvaluator`. They need the `onnx` extra."""

import copy
from typing import Any

from primdispatch.desc.attr import attr_from_keywords
from primdispatch.errors import InvalidArguments
from primdispatch.onnx.nodes import OPERATORS

try:
    from onnx.reference.op_run import OpRun
except ImportError as error:
    raise ImportError(
        "primdispatch.onnx needs onnx: install primdispatch with its [onnx] extra"
    ) from error

__all__ = ["operators"]

_NODES_OWN = ("post_ops", "dst_dtype", "_scale", "_zero_point")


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
