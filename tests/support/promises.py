"""Data like users', and the promises that each output keeps on it, whatever the algorithm."""

import numpy as np

import primdispatch as pdx
from support.layers import assert_same

WINDOW_TOLERANCE = {"float64": 1e-12}  # else 1e-4: the sums are f32
_ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24}


def _decades(dtype):
    """Of the range that the type can hold, with room left for the sums."""
    return {"float16": 3.5, "float64": 100}.get(np.dtype(dtype).name, 28)


def _across(shape, rng):
    """Rises from 0 to 1 along a random direction of space, or of a matrix."""
    grids = np.meshgrid(*(np.linspace(0, 1, n) for n in shape[2:] or shape), indexing="ij")
    slope = sum(rng.uniform(-1, 1) * grid for grid in grids)
    return np.broadcast_to((slope - slope.min()) / (np.ptp(slope) or 1), shape)


def _spikes(shape, rng, dtype):
    x, count = rng.standard_normal(shape), 1 + np.prod(shape[-2:]) // 300
    sizes = 10 ** rng.uniform(1, _decades(dtype), count) * rng.choice([-1, 1], count)
    x[tuple(rng.integers(shape, size=(count, len(shape))).T)] = sizes
    return x


def _ramp(shape, rng, dtype):
    return rng.standard_normal(shape) * 10 ** (_decades(dtype) * (2 * _across(shape, rng) - 1))


def _holes(shape, rng, dtype):
    return rng.random(shape) * 100 * (np.sin(9 * _across(shape, rng)) > 0.3)


def _step(shape, rng, dtype):
    """All channels are alike, and one side is a little louder than a guard would notice."""
    return np.where(_across(shape, rng) > 0.5, 0.7 * 2 ** rng.uniform(1, 7), 0.7)


def _offset(shape, rng, dtype):
    return rng.standard_normal(shape) + (1e3 if np.dtype(dtype).itemsize == 2 else 1e6)


def _counts(shape, rng, dtype):
    return rng.integers(0, 2 ** rng.integers(1, 8), shape) * (_across(shape, rng) > 0.2)


def _large_whole(shape, rng, dtype):
    offset = {"float32": 6e4, "float64": 1e13}.get(np.dtype(dtype).name, 200)
    return rng.integers(0, 32, shape) + offset


def _signs(shape):
    """One for each channel, alike in the source and the weights."""
    return np.sign(np.sin(np.indices(shape)[min(1, len(shape) - 1)] ** 2 + 1.0))


def _matched(shape, rng, dtype):
    """Each channel has the same rough image times its sign, with quiet stripes across it."""
    image = rng.choice([-1, 1], shape[2:]) * rng.uniform(0.9, 1, shape[2:])
    is_quiet = np.sin(_across(shape, rng) * max(shape[2:] or shape) / rng.uniform(2, 6)) > 0
    return _signs(shape) * image * np.where(is_quiet, 2 ** -rng.uniform(1, 5), 1)


def _one_tap(shape, rng):
    """In each output, so that no error cancels on matched data."""
    taps = rng.random((shape[0], *[1] * len(shape[1:2]), *shape[2:])) ** 40
    sizes = rng.choice([np.ones(shape), rng.random(shape), 1 + np.indices(shape).sum(axis=0) % 2])
    return _signs(shape) * sizes * np.maximum(taps / taps.max(), 1e-6)


def _ordinary(shape, rng):
    return rng.standard_normal(shape) / 8


def _non_negative(shape, rng):
    return rng.random(shape) * (rng.random(shape) < 0.7)


def _whole(shape, rng):
    return rng.integers(rng.choice([-2, 0]), 3, shape)


# For each kind of data: the source, and the weights that it is hardest with.
KINDS = {
    "spikes": (_spikes, _ordinary),
    "ramp": (_ramp, _ordinary),
    "holes": (_holes, _non_negative),
    "step": (_step, lambda shape, rng: np.full(shape, rng.random())),
    "matched": (_matched, _one_tap),
    "offset": (_offset, _ordinary),
    "counts": (_counts, _whole),
    "large whole": (_large_whole, _whole),
    "whole spikes": (lambda *arguments: np.rint(_spikes(*arguments)), _whole),
}


def hard_data(case, kind, seed=0):
    """A source and weights of the case's float type."""
    rng, (source, weights) = np.random.default_rng(seed), KINDS[kind]
    src_shape, weights_shape, *_ = case._sizes()
    x = source(src_shape, rng, case.dtype)
    return np.asarray(x).astype(case.dtype), weights(weights_shape, rng).astype(case.dtype)


def check_promises(case, x, w, **attr):
    """Run the case's geometry with no bias or post-op. `Unimplemented` passes through."""
    dtype = "float64" if case.dtype == "float64" else "float32"
    arrays = (np.ascontiguousarray(case.stored(x)), case.stored_weights(w))
    options = case.options() | attr | {"dst_dtype": dtype}
    if case.planned:
        got = getattr(pdx, f"plan_{case.function}")(*arrays, **options)(arrays[0])
    else:
        got = getattr(pdx, case.function)(*arrays, **options)
    x, w = x.astype(np.float64), w.astype(np.float64)
    expected, bound = case.stored(case.sums(x, w)), case.stored(case.window_bound(x, w))

    allowed = WINDOW_TOLERANCE.get(dtype, 1e-4) * bound + _ROUNDING[dtype] * np.abs(expected)
    wrong = ~(np.abs(got - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} outputs pass their window's bound"
    if x.min(initial=0) >= 0 and w.min(initial=0) >= 0:
        assert got.min(initial=0) >= 0
    if (x == np.rint(x)).all() and (w == np.rint(w)).all():
        # There, no partial sum can round, in whatever order a direct method adds.
        is_exact = case.stored(case.sums(np.abs(x), np.abs(w))) <= 1 / _ROUNDING[dtype]
        assert_same(got[is_exact], expected[is_exact].astype(dtype))
