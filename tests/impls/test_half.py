"""f16 and bf16 as storage, and `fpmath`."""

import numpy as np
import pytest
from support.cases import BY_PHASE, algorithm_of, check_drawn, entries_of, kernel_entries, typical
from support.geometry import HALVES, problems
from support.layers import assert_same
from support.operations import Case, Product, Transposed

every_kernel = pytest.mark.parametrize(("of", "entry"), kernel_entries())
direct_kernels = pytest.mark.parametrize(
    ("of", "entry"), kernel_entries(("winograd", "fft", "tensor_core"))
)
both_types = pytest.mark.parametrize("dtype", HALVES)


@pytest.mark.shapes
@pytest.mark.parametrize(("of", "entry"), entries_of(Case, Transposed, Product))
def test_drawn_geometry(of, entry):
    check_drawn(entry, problems(algorithm_of(entry), HALVES, of), generated=2, others=10)


@pytest.mark.shapes
@every_kernel
def test_a_residual_and_a_sum(engine, of, entry):
    dtype = HALVES[entry.endswith("avx2")]  # tests/test_page_edges.py has both on each kernel
    post_ops = (("add", "full"), "sum", ("mul", "channel", "float32"), "relu")
    typical(entry, of=of).but(dtype=dtype, post_ops=post_ops).check(impl=entry)


@pytest.mark.shapes
@pytest.mark.parametrize(("of", "entry"), entries_of(Product, Transposed, without=BY_PHASE))
@pytest.mark.parametrize(("dtype", "dst_dtype"), [("float16", "float32"), ("float32", "bfloat16")])
def test_another_type_of_result(engine, of, entry, dtype, dst_dtype):
    typical(entry, of=of).but(dtype=dtype, dst_dtype=dst_dtype).check(impl=entry)


@pytest.mark.shapes
@direct_kernels
@both_types
def test_every_value_is_read_exactly_and_rounded_to_even(engine, of, entry, dtype):
    """One weight is 1.5 and the others 0, so the only rounding is the store's, with many ties."""
    case = typical(entry, size=(31, 33), of=of).but(dtype=dtype)
    x, w, b = case.data()
    values = np.random.default_rng(0).permutation(1 << 16).astype("uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values.astype("float32"))
        x = np.resize(values[(sizes < 1e38) & (sizes > 1e-37)], x.shape)  # f32's normal range
    w[...] = b[...] = 0
    w[(0, ...) if of is Product else (..., *(0,) * (w.ndim - 1))] = 1.5
    with np.errstate(over="ignore"):
        expected = case.sums(x, w).astype("float32").astype(dtype)
    assert_same(case.check((x, w, b), impl=entry), case.stored(expected))


@pytest.mark.shapes
@every_kernel
@both_types
def test_a_nan_is_stored_as_a_nan_and_stays_in_its_sums(engine, of, entry, dtype):
    case = typical(entry, size=(31, 33), of=of).but(dtype=dtype)
    x, w, b = case.data()
    x.view("uint16").flat[[0, -1]] = 0x7FFF, 0xFFFF  # rounding by a carry would make these zero
    assert np.isnan(case.check((x, w, b), impl=entry)).any()


@pytest.mark.parametrize("fpmath", ["tf32", "bf16", "f16", "any"])
@pytest.mark.parametrize("of", [Case, Transposed, Product])
def test_fpmath_keeps_the_storage_and_the_bound_of_its_type(of, fpmath):
    assert typical("any", of=of).check(fpmath=fpmath).dtype == np.float32
