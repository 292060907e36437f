"""ONNX models on our primitives. It needs the `onnx` extra.

`model` reads a file into `graphs`; `segments` divides a graph where shapes depend on data; `plan`
runs the parts, each of which `table` translates into one network.
"""

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        "primdispatch.onnx needs onnx: install primdispatch with its [onnx] extra"
    ) from error

from primdispatch.onnx.new_ops import evaluator, operators
from primdispatch.onnx.session import InferenceSession

__all__ = ["InferenceSession", "evaluator", "operators"]
