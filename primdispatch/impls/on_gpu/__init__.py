"""The ordered lists of the GPU engines: specialists first, and last one that takes any shape."""

from collections.abc import Callable
from typing import Any

from primdispatch.core.implementation import Algorithm, Conf, Target
from primdispatch.core.reason import Refusal
from primdispatch.host.gpu import Gpu
from primdispatch.impls.on_gpu import depthwise, tensor_core, tiled


def _algorithm(
    name: str,
    init_conf: Callable[[Any, Gpu], Conf | Refusal],
    engines: tuple[str, ...] = ("opencl", "cuda"),
) -> Algorithm:
    def on_its_gpu(p: Any, target: Target) -> Conf | Refusal:
        assert target.gpu
        return init_conf(p, target.gpu)

    return Algorithm(name, engines, on_its_gpu)


_GEMV = _algorithm("gemv", tiled.gemv)
_TENSOR_CORE = _algorithm("tensor_core", tensor_core.init_conf, ("cuda",))
_DIRECT = _algorithm("direct", tiled.direct)

CONVOLUTION = (
    _algorithm("depthwise", depthwise.init_conf),
    _GEMV,
    _TENSOR_CORE,
    _algorithm("pointwise", tiled.pointwise),
    _DIRECT,
)
DECONVOLUTION = (_TENSOR_CORE, _DIRECT)
MATMUL = (_GEMV, _TENSOR_CORE, _algorithm("gemm", tiled.gemm))
