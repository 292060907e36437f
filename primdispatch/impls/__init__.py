"""The ordered lists: specialists first, the reference last."""

from primdispatch.core.implementation import Algorithm
from primdispatch.impls import (
    col2im_gemm,
    depthwise,
    fft,
    gemv,
    grouped,
    im2col_gemm,
    indirect_gemm,
    matmul_gemm,
    on_gpu,
    planar,
    pointwise,
    pooling,
    reference,
    subpixel,
    weights_gradient,
    winograd,
)
from primdispatch.impls.phased import phased

CONVOLUTION = (
    planar.ALGORITHM,
    depthwise.ALGORITHM,
    grouped.ALGORITHM,
    winograd.ALGORITHM,
    fft.ALGORITHM,
    pointwise.ALGORITHM,
    indirect_gemm.ALGORITHM,
    im2col_gemm.ALGORITHM,
    reference.CONVOLUTION,
)
DECONVOLUTION = (
    phased(planar.ALGORITHM),
    phased(depthwise.ALGORITHM),
    phased(grouped.ALGORITHM),
    phased(winograd.ALGORITHM),
    phased(fft.ALGORITHM),
    subpixel.ALGORITHM,
    col2im_gemm.ALGORITHM,
    reference.CONVOLUTION,
)
MATMUL = (
    gemv.ALGORITHM,
    matmul_gemm.ALGORITHM,
    reference.MATMUL,
)

WEIGHTS_GRADIENT = (
    weights_gradient.DEPTHWISE,
    weights_gradient.GEMM,
    weights_gradient.REFERENCE,
)
POOLING = (pooling.ALGORITHM, pooling.REFERENCE)

# By operation and kind of engine.
LISTS: dict[tuple[str, str], tuple[Algorithm, ...]] = {
    ("convolution", "cpu"): CONVOLUTION,
    ("convolution", "gpu"): on_gpu.CONVOLUTION,
    ("deconvolution", "cpu"): DECONVOLUTION,
    ("deconvolution", "gpu"): on_gpu.DECONVOLUTION,
    ("matmul", "cpu"): MATMUL,
    ("matmul", "gpu"): on_gpu.MATMUL,
    ("weights_gradient", "cpu"): WEIGHTS_GRADIENT,
    ("pooling", "cpu"): POOLING,
}


def algorithms_for(operation: str, engine: str) -> tuple[Algorithm, ...]:
    return LISTS.get((operation, "cpu" if engine == "cpu" else "gpu"), ())
