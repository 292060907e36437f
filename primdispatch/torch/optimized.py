"""`optimize`, and the module that it returns."""

import copy
import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from primdispatch import InvalidArguments, PerformanceWarning
from primdispatch.api.stored_plan import check_format
from primdispatch.desc import checks
from primdispatch.host.lru import ByteLru, fork_safe_lock
from primdispatch.torch import threads
from primdispatch.torch.capture import Capture, cloned, export
from primdispatch.torch.compiled import compiler
from primdispatch.torch.explanation import Explanation, Step, explanation
from primdispatch.torch.layer import checked_choices
from primdispatch.torch.layouts import axes_by_stride
from primdispatch.torch.weights import SharedLayers

_FORMAT = 1  # of a pickle
_CAPTURES_KEPT = 16
_SIZES_KEPT = 1024  # whose guards need not be evaluated again
_tracing = fork_safe_lock()  # PyTorch traces by patching its own globals


def optimize(model: Any, example: Any, **attr: Any) -> "Optimized":
    """A module for inference, with the convolutions of `model` on primdispatch.

    `example` is an input: a tensor, a tuple of arguments, or a dict of keyword arguments. Other
    sizes work too. The result has its own copy of the weights, and `model` is left as it is.
    `**attr` are the fields of `Attr` that choose an implementation, such as `heuristics`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArguments(f"model must be a torch.nn.Module, got {checks.shown(model)}")
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule):
            raise InvalidArguments(
                f"{name} is TorchScript, which cannot be traced; pass its source"
            )
        if module.training:
            raise InvalidArguments(f"{name} is in training mode; call model.eval() first")
    choices = checked_choices(attr)
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = example if isinstance(example, tuple) else (example,), {}

    own = _copied(model)
    optimized = Optimized(own, choices)
    # The first call compiles and packs. It must change neither the example nor the model's state.
    buffers = [buffer.clone() for buffer in own.buffers()]
    with torch.no_grad():
        args, kwargs = cloned((args, kwargs))
        optimized(*args, **kwargs)
        for buffer, before in zip(own.buffers(), buffers, strict=True):
            buffer.copy_(before)
    return optimized


class Optimized(torch.nn.Module):  # type: ignore[misc]
    """It is called like the model, and many threads may call it at once."""

    def __init__(self, model: Any, choices: Mapping[str, Any]) -> None:
        super().__init__()
        self.training = False
        # Not a submodule: `to` and `load_state_dict` would change it behind the packed weights.
        self.__dict__["_model"] = model
        self._choices = choices
        self._layers = SharedLayers()
        self._captures: list[tuple[Hashable, Capture]] = []
        self._accepted: ByteLru[Capture] = ByteLru(_SIZES_KEPT)
        self._compiled: Callable[..., Any] | None = None
        self._compiled_steps: list[Step] = []
        self._steps: list[Step] = []
        self._notes = [] if threads.runtime() else ["PyTorch has no OpenMP threads to share."]

    def explain(self) -> Explanation:
        """Each layer's implementation in the latest call, or why it stays in PyTorch."""
        return explanation(self._steps, self._notes)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # so that naming an argument needs no other capture
            bound = inspect.signature(self._model.forward).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        leaves, structure = pytree.tree_flatten((args, kwargs))
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        kind = structure, autocast, *map(_kind, leaves)
        key = kind, *(leaf.shape for leaf in leaves if torch.is_tensor(leaf))
        with torch.no_grad():
            capture = self._accepted.get(key) or self._capture(kind, leaves, structure)
            if capture is None:
                assert self._compiled
                self._steps = self._compiled_steps
                return self._compiled(*args, **kwargs)
            self._accepted.put(key, capture, 1)
            self._steps = capture.steps
            return capture(leaves)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise InvalidArguments("an optimized model is for inference; train the original")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (_FORMAT, self._model, self._choices)

    def _capture(self, kind: Hashable, leaves: Sequence[Any], structure: Any) -> Capture | None:
        """None if the model cannot be exported."""
        with _tracing:
            for own_kind, capture in self._captures:
                if own_kind == kind and capture.accepts(leaves):
                    return capture
            if self._compiled:
                return None
            # If the input is at fault, the model's own error says it best.
            args, kwargs = pytree.tree_unflatten(cloned(leaves), structure)
            eager = _copied(self._model)(*args, **kwargs)
            try:
                program = export(self._model, leaves, structure)
            except Exception as error:
                self._compile(f"{type(error).__name__}: {error}".splitlines()[0][:200])
                return None
            return self._keep(kind, Capture(program, eager, self._layers, self._choices))

    def _keep(self, kind: Hashable, capture: Capture) -> Capture:
        self._captures.append((kind, capture))
        if len(self._captures) > _CAPTURES_KEPT:
            del self._captures[0]
            self._accepted.clear()
            message = (
                f"the model was exported over {_CAPTURES_KEPT} times: it fixes its inputs' sizes, "
                "or takes a changing number that could be a tensor"
            )
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        return capture

    def _compile(self, failure: str) -> None:
        backend = compiler(self._choices, self._compiled_steps)
        self._compiled = torch.compile(self._model.__call__, backend=backend)
        self._notes.append(f"It runs in pieces, on torch.compile: torch.export gave {failure}")
        warnings.warn(self._notes[-1], PerformanceWarning, stacklevel=1)


def restore(stored_format: int, model: Any, choices: Mapping[str, Any]) -> Optimized:
    """Stored pickles name this function, so it must keep its name and its module."""
    check_format("model", stored_format, _FORMAT)
    return Optimized(model, choices)


def _kind(leaf: Any) -> Hashable:
    """All that a trace may depend on, but for sizes."""
    if torch.is_tensor(leaf):
        if leaf.requires_grad and torch.is_grad_enabled():
            raise InvalidArguments("an input needs a gradient, which is not recorded; detach it")
        return leaf.dtype, leaf.device, axes_by_stride(leaf)
    if leaf is None or isinstance(leaf, bool | int | float | str):
        return repr(leaf)
    raise InvalidArguments(
        "inputs must be tensors, numbers, strings or None, alone or in tuples, lists and dicts; "
        f"got {type(leaf).__name__}"
    )


def _copied(model: Any) -> Any:
    """`deepcopy` refuses a tensor that autograd made, such as `weight_norm` keeps."""
    values = (value for module in model.modules() for value in vars(module).values())
    made = {id(v): v.detach().clone() for v in values if torch.is_tensor(v) and not v.is_leaf}
    return copy.deepcopy(model, made)
