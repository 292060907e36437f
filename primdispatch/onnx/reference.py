"""Operations that run on ONNX's reference implementation, and what that overlooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from primdispatch.desc import checks
from primdispatch.errors import InvalidArguments
from primdispatch.onnx.functions import alone
from primdispatch.onnx.graphs import Operation

# With their usual activations.
_RECURRENT = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# It takes these attributes, and computes as if they had their defaults.
_OVERLOOKED = {
    **dict.fromkeys(_RECURRENT, ("clip", "input_forget")),
    "ai.onnx.ml.TreeEnsemble": ("post_transform",),
}
_LENGTHS, _STATES = 4, slice(5, 7)  # among the inputs of a recurrent operator


class Reference:
    def __init__(self, operation: Operation) -> None:
        from onnx.reference import ReferenceEvaluator  # most models never pay for importing it

        _refuse_overlooked(operation)
        self._operation, node = operation, alone(operation)
        if operation.type == "RoiAlign" and operation.version < 16:  # the default has changed
            shift = onnx.helper.make_attribute(
                "coordinate_transformation_mode", "output_half_pixel"
            )
            node.attribute.append(shift)
        self._names = [*node.input, *operation.captured]
        node.output[:] = [f"output {index}" for index in range(len(node.output))]
        outputs = list(map(onnx.helper.make_empty_tensor_value_info, node.output))
        graph = onnx.helper.make_graph([node], "alone", [], outputs)
        try:
            self._evaluator = ReferenceEvaluator(graph, dict(operation.opsets))
        except (RuntimeError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidArguments(f"neither primdispatch nor onnx can run it: {cause}") from None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """`inputs` end with what the operation captures. One that is left out is None."""
        if self._operation.type in _RECURRENT and any(self._operation.inputs[_LENGTHS:][:1]):
            return self._by_length(list(inputs))
        if self._operation.type == "STFT" and inputs[0].ndim == 2:  # as PyTorch exports a signal
            return self._run([inputs[0][..., None], *inputs[1:]])
        return self._run(inputs)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, dict(zip(self._names, inputs, strict=True)))
        except (RuntimeError, AssertionError, AttributeError, ImportError) as error:
            raise InvalidArguments(f"ONNX's reference implementation fails: {error}") from error
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    def _by_length(self, inputs: list[Any]) -> list[Any]:
        """It overlooks `sequence_lens`, so the sequences of each length run by themselves."""
        x, lengths, is_batch_first = inputs[0], inputs[_LENGTHS], self._operation.get("layout", 0)

        def in_order(array: Any) -> Any:
            """A view with the batch first, and then any time."""
            return array if is_batch_first else np.moveaxis(array, -2, 0)

        def picked(array: Any, rows: Any, length: int | None = None) -> Any:
            part = in_order(array)[rows, :length]
            return part if is_batch_first else np.moveaxis(part, 0, -2)

        if not ((lengths >= 0) & (lengths <= in_order(x).shape[1])).all():
            raise InvalidArguments(
                f"sequence_lens {checks.shown(lengths)} do not suit the input {x.shape}"
            )
        results = self._run(inputs)
        for length in set(lengths.tolist()) - {in_order(x).shape[1]}:
            rows, part = lengths == length, inputs.copy()
            part[0], part[_LENGTHS] = picked(x, rows, length), lengths[rows]
            part[_STATES] = [None if each is None else picked(each, rows) for each in part[_STATES]]
            for whole in results:
                in_order(whole)[rows] = 0
            for whole, own in zip(results, self._run(part), strict=True) if length else ():
                in_order(whole)[rows, : in_order(own).shape[1]] = in_order(own)
        return results


def _refuse_overlooked(operation: Operation) -> None:
    names = [name for name in _OVERLOOKED.get(operation.type, ()) if operation.get(name)]
    given = [name.lower() for name in operation.get("activations", ())]
    if (usual := _RECURRENT.get(operation.type)) and given not in ([], usual, usual * 2):
        names.append("activations")
    if names:
        raise InvalidArguments(f"neither primdispatch nor onnx computes its {names[0]}")
