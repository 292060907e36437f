"""The ordered list: specialists first, the reference last."""

from primdispatch.impls import (
    depthwise,
    fft,
    grouped,
    im2col_gemm,
    indirect_gemm,
    planar,
    pointwise,
    reference,
    winograd,
)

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
