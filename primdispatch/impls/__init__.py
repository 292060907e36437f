"""The ordered list: specialists first, the reference last."""

from primdispatch.impls import im2col_gemm, indirect_gemm, pointwise, reference, winograd

CONVOLUTION = (
    winograd.ALGORITHM,
    pointwise.ALGORITHM,
    indirect_gemm.ALGORITHM,
    im2col_gemm.ALGORITHM,
    reference.ALGORITHM,
)
