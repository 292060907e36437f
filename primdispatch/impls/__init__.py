"""The ordered lists: specialists first, the reference last."""

from primdispatch.core.implementation import Algorithm
from primdispatch.core.problem import Problem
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
    reference.ALGORITHM,
)
DECONVOLUTION = (
    phased(planar.ALGORITHM),
    phased(depthwise.ALGORITHM),
    phased(grouped.ALGORITHM),
    phased(winograd.ALGORITHM),
    phased(fft.ALGORITHM),
    subpixel.ALGORITHM,
    col2im_gemm.ALGORITHM,
    reference.ALGORITHM,
)
MATMUL = (
    gemv.ALGORITHM,
    matmul_gemm.ALGORITHM,
    reference.ALGORITHM,
)
WEIGHTS_GRADIENT = (
    weights_gradient.DEPTHWISE,
    weights_gradient.GEMM,
    reference.ALGORITHM,
)


def algorithms_for(p: Problem, engine: str | None) -> tuple[Algorithm, ...]:
    """The gradient of the data is a deconvolution or a convolution, and takes that list."""
    if engine and engine != "cpu":
        return on_gpu.algorithms_for(p.kind, engine.partition(":")[0])
    return {
        "convolution": CONVOLUTION,
        "deconvolution": DECONVOLUTION,
        "matmul": MATMUL,
        "weights_gradient": WEIGHTS_GRADIENT,
    }[p.kind]
