"""`tensor.data`, whose writes neither a tensor's version nor a trace would see."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_GET, _SET = torch.Tensor.data.__get__, torch.Tensor.data.__set__


class CountedWrites(TorchFunctionMode):  # type: ignore[misc]
    """`.data` is `.detach()`, which shares the tensor's version."""

    def __init__(self) -> None:
        super().__init__()
        self.uses_data = False

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (_GET, _SET):
            self.uses_data = True
        return args[0].detach() if function == _GET else function(*args, **kwargs or {})


class TracedWrites(TorchFunctionMode):  # type: ignore[misc]
    """After `tensor.data = value`, each operation gets the value in place of the tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[int, tuple[Any, Any]] = {}  # holding the tensor keeps its id unique

    def value_of(self, tensor: Any) -> Any:
        return self._assigned.get(id(tensor), (None, tensor))[1]

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == _SET:
            self._assigned[id(args[0])] = args[0], self.value_of(args[1])
            return None
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.value_of, (args, kwargs or {}))
        return args[0].detach() if function == _GET else function(*args, **kwargs)
