"""The ordered lists of the GPU engines: specialists first, and last one that takes any shape."""

import functools
from collections.abc import Callable

from primdispatch.core.implementation import Algorithm, Conf, Target
from primdispatch.core.problem import Problem
from primdispatch.core.reason import Refusal
from primdispatch.host.gpu import Gpu
from primdispatch.impls.on_gpu import depthwise, tensor_core, tiled

_BOTH = ("opencl", "cuda")

_ALGORITHMS: dict[str, tuple[Callable[[Problem, Gpu], Conf | Refusal], tuple[str, ...]]] = {
    "depthwise": (depthwise.init_conf, _BOTH),
    "gemv": (tiled.gemv, _BOTH),
    "tensor_core": (tensor_core.init_conf, ("cuda",)),
    "pointwise": (tiled.pointwise, _BOTH),
    "gemm": (tiled.pointwise, _BOTH),
    "direct": (tiled.direct, _BOTH),
}
_LISTS = {
    "convolution": ("depthwise", "gemv", "tensor_core", "pointwise", "direct"),
    "deconvolution": ("tensor_core", "direct"),
    "matmul": ("gemv", "tensor_core", "gemm"),
    "weights_gradient": ("direct",),  # to carry the refusal
}


def _init_conf(name: str, p: Problem, target: Target) -> Conf | Refusal:
    """The dispatcher has the reasons where there is no device, or no kernel for the types."""
    return _ALGORITHMS[name][0](p, target.gpu) if target.gpu else ()


@functools.cache
def algorithms_for(kind: str, engine: str) -> tuple[Algorithm, ...]:
    return tuple(
        Algorithm(name, (engine,), functools.partial(_init_conf, name))
        for name in _LISTS[kind]
        if engine in _ALGORITHMS[name][1]
    )
