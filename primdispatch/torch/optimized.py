"""`optimize`, and the module that it returns."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from primdispatch import InvalidArguments, PerformanceWarning
from primdispatch.api.stored_plan import check_format
from primdispatch.desc import checks
from primdispatch.torch import threads
from primdispatch.torch.capture import MISSING, Captures, Run, Uncapturable, cloned, copied
from primdispatch.torch.compiled import compiler
from primdispatch.torch.explanation import Explanation, Step, explanation
from primdispatch.torch.layer import checked_choices
from primdispatch.torch.rewrite import rewrite
from primdispatch.torch.weights import Frozen, SharedLayers

_FORMAT = 1  # of a pickle


def optimize(model: Any, example: Any, **attr: Any) -> "Optimized":
    """A module for inference, with the convolutions of `model` on primdispatch.

    `example` is an input: a tensor, a tuple of arguments, or a dict of keyword arguments. Other
    sizes work too. The result has its own copy of the weights and the state, and `model` is left
    as it is. `**attr` are the fields of `Attr` that choose an implementation, such as `heuristics`.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, torch.nn.Module):
        raise InvalidArguments(f"model must be a torch.nn.Module, got {checks.shown(model)}")
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule):
            raise InvalidArguments(
                f"{name} is TorchScript, which cannot be traced; pass its source"
            )
    for name, tensor in (*model.named_parameters("model"), *model.named_buffers("model")):
        if torch.nn.parameter.is_lazy(tensor):
            raise InvalidArguments(f"{name} has no values yet; call the model once first")
    for name in _in_training(model, "model"):
        raise InvalidArguments(f"{name} is in training mode; call model.eval() first")
    choices = checked_choices(attr)
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = example if isinstance(example, tuple) else (example,), {}

    optimized = Optimized(_private(model), choices)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        optimized._rehearse(model, args, kwargs)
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
        self._captures = Captures(model, self._converted)
        self._in_pieces: Callable[..., Any] | None = None
        self._this_call = threading.local()
        self._steps: list[Step] = []
        self._notes = [] if threads.runtime() else ["PyTorch has no OpenMP threads to share."]

    def explain(self) -> Explanation:
        """Each layer's implementation in the latest call, or why it stays in PyTorch."""
        return explanation(self._steps, self._notes)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            leaves = pytree.tree_leaves((args, kwargs))
            if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in leaves):
                raise InvalidArguments(
                    "an input needs a gradient, which is not recorded; detach it"
                )
        self._this_call.steps = []
        with torch.no_grad():
            result = self._call(*self._by_position(args, kwargs))
        self._steps = self._this_call.steps
        return result

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, so it can be the frozen part of a model in training."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        with self._captures.lock:
            return restore, (_FORMAT, copied(self._model), self._choices)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimized":
        return restore(*self.__reduce__()[1])

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._in_pieces:
            try:
                return self._captures(args, kwargs)
            except Uncapturable as refusal:
                self._run_in_pieces(refusal)
                if refusal.result is not MISSING:
                    return refusal.result
        assert self._in_pieces
        # Otherwise each value of a counter would be compiled anew.
        with torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True):
            return self._in_pieces(self._model, args, kwargs)

    def _rehearse(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles and packs. The first real call must still find the state of `original`."""
        args, kwargs = self._by_position(args, kwargs)
        self._this_call.steps = []
        try:
            self._captures.rehearse(args, kwargs)
        except Uncapturable as refusal:
            self._run_in_pieces(refusal)
            self.__dict__["_model"] = _private(original)
            self(*cloned(args), **cloned(kwargs))
            self.__dict__["_model"] = _private(original)
        self._steps = self._this_call.steps

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """So that naming an argument needs no other capture."""
        if not kwargs:
            return args, kwargs
        bound = inspect.signature(self._model.forward).bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _converted(self, module: GraphModule, state: list[Node]) -> Run:
        steps = rewrite(module, Frozen(module, state, self._layers), self._choices)
        steps = [step._replace(name=step.name.partition(".")[2]) for step in steps]  # less "model."
        converted = threads.on_pytorchs_threads(module.forward)

        def run(*inputs: Any) -> Any:
            self._this_call.steps = steps
            return converted(*inputs)

        return run

    def _add_steps(self, steps: list[Step]) -> None:
        self._this_call.steps.extend(steps)

    def _run_in_pieces(self, refusal: Uncapturable) -> None:
        with self._captures.lock:
            if self._in_pieces:
                return
            if self._captures.has_bounded_deque:  # Dynamo reads one as if it had no `maxlen`
                self._in_pieces = _called
                self._notes.append(f"It runs in PyTorch: it has a bounded deque, and {refusal}")
            else:
                backend = compiler(self._choices, self._add_steps)
                self._in_pieces = torch.compile(_called, backend=backend, isolate_recompiles=True)
                self._notes.append(f"It runs in pieces, on torch.compile: {refusal}")
        warnings.warn(self._notes[-1], PerformanceWarning, stacklevel=1)


def restore(stored_format: int, model: Any, choices: Mapping[str, Any]) -> Optimized:
    """Stored pickles name this function, so it must keep its name and its module."""
    check_format("model", stored_format, _FORMAT)
    return Optimized(model, choices)


def _private(model: Any) -> Any:
    """A copy, in which parts that were optimized or compiled before are plain modules again."""

    def unwrapped(module: Any) -> Any:
        if isinstance(module, Optimized):
            return module._model
        if isinstance(module, torch._dynamo.OptimizedModule):
            return unwrapped(module._orig_mod)
        for name, child in module._modules.items():
            module._modules[name] = None if child is None else unwrapped(child)
        return module

    return unwrapped(copied(model))


def _called(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _in_training(module: Any, name: str) -> Iterator[str]:
    """The modules in training mode. An exported one has no mode, though its flag is set."""
    if hasattr(module, "range_constraints"):
        return
    if module.training:
        yield name
    for child_name, child in module.named_children():
        yield from _in_training(child, f"{name}.{child_name}")
