"""The model's attributes and methods, as those of its optimized form."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from primdispatch.torch.capture import Captures, is_graph_input
from primdispatch.torch.runner import needs_gradient


class Members:
    """`fast` stands for a call of `model`, whose graphs `captures` has."""

    def __init__(self, model: Any, fast: Callable[..., Any], captures: Captures) -> None:
        self._model, self._fast = model, fast
        self._lock, self._watches = captures.lock, captures.watches

    def get(self, name: str) -> Any:
        with self._lock:  # while the model is traced, it holds stand-ins for its weights
            value = getattr(self._model, name)
            if inspect.ismethod(value) and value.__self__ is self._model:
                return self._method(value)
            self._watches.hand_out(name, value)
            return value

    def set(self, name: str, value: Any) -> None:
        with self._lock:
            self._watches.expose()
            setattr(self._model, name, value)

    def _method(self, bound: Any) -> Callable[..., Any]:
        @functools.wraps(bound)
        def method(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                self._watches.expose()
                result = bound.__func__(self._twin, *args, **kwargs)
            return self._fast if result is self._twin else result

        return method

    @functools.cached_property
    def _twin(self) -> Any:
        """The model under another class: it has the same attributes, but its calls are fast."""
        model, kind = self._model, type(self._model)

        def forward(_: Any) -> Any:
            """The graphs include the model's own hooks, which `forward` alone must not run."""
            if model._forward_hooks or model._forward_pre_hooks:
                return model.forward
            return functools.wraps(model.forward)(functools.partial(self._call, model.forward))

        members = {"__module__": kind.__module__, "forward": property(forward)}
        members["__call__"] = lambda _, *args, **kwargs: self._call(model, *args, **kwargs)
        twin: Any = object.__new__(type(kind.__name__, (kind,), members))
        object.__setattr__(twin, "__dict__", vars(model))
        return twin

    def _call(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls that no graph can take, as with a decoder's cache, run in PyTorch."""
        if needs_gradient(args, kwargs) or not is_graph_input((args, kwargs)):
            return eager(*args, **kwargs)
        try:
            return self._fast(*args, **kwargs)
        finally:
            self._watches.expose()  # the method goes on
