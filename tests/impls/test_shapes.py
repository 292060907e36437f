"""oneDNN's own test problems, on every entry that accepts them."""

import itertools
import math

import attrs
import numpy as np
import pytest
from support import SHARED, oracle, unavailable
from support.cases import assert_close, threads_for

import primdispatch as pdx

pytestmark = pytest.mark.shapes

FOLDER = SHARED / "shapes"
OPERATIONS = {
    "conv": (pdx.ConvDesc, pdx.Convolution),
    "deconv": (pdx.DeconvDesc, pdx.Deconvolution),
}
PROBLEMS = [
    pytest.param(kind, token, id=f"{kind}-{path.name}-{token}")
    for kind in OPERATIONS
    for path in sorted((FOLDER / kind).glob("shapes_*"))
    for line in path.read_text().splitlines()
    for token in line.partition("#")[0].split()
]
SAMPLES = 48
# One problem has 0.9 GB of weights and one output channel, which a whole vector would multiply.
MAX_PACKED_BYTES = 2 << 30
# Another has seven million taps, for which an entry that loops over them in Python needs minutes.
MAX_SECONDS = 30
_NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def test_all_problems_are_found():
    if not FOLDER.is_dir():
        unavailable("../shared/shapes is missing")
    assert len(PROBLEMS) == 382 + 116


def with_small_batch(desc):
    image_flops = 2 * math.prod(desc.dst.dims[2:]) * math.prod(desc.weights.dims)
    batch = 2 if image_flops < 20e6 else 1
    src, dst = (pdx.MemoryDesc((batch, *d.dims[1:]), "f32", d.tag) for d in (desc.src, desc.dst))
    return attrs.evolve(desc, src=src, dst=dst)


def sampled_outputs(extent):
    """Every output of a small problem; of a large one, the corners and some more."""
    if math.prod(extent) <= SAMPLES:
        return np.array(list(np.ndindex(extent)))
    corners = list(itertools.product(*({0, size - 1} for size in extent)))
    return np.vstack(
        [corners, np.random.default_rng(0).integers(extent, size=(SAMPLES, len(extent)))]
    )


def noise(shape, scale):
    """Repeats with a prime period, since drawing it all would take longer than the test."""
    count = math.prod(shape)
    return np.resize(_NOISE[:count] * np.float32(scale), count).reshape(shape)


@pytest.mark.parametrize(("kind", "text"), PROBLEMS)
def test_every_accepting_entry_agrees_with_the_oracle(kind, text):
    describe, build = OPERATIONS[kind]
    desc = with_small_batch(describe.parse(text, tag="nhwc"))
    (batch, ic, *in_size), (_, oc, *out_size) = desc.src.dims, desc.dst.dims
    x = noise((batch, *in_size, ic), 1)
    depth = ic // desc.groups * math.prod(desc.kernel)
    w = noise((oc, *desc.kernel, ic // desc.groups), depth**-0.5)
    w = np.moveaxis(np.flip(w, 0), -1, 1)
    points = sampled_outputs((batch, *out_size))
    expected = oracle.conv_at(
        points,
        np.moveaxis(x, -1, 1),
        w,
        stride=desc.strides,
        dilation=[dilate + 1 for dilate in desc.dilates],
        padding=list(zip(desc.padding_l, desc.padding_r, strict=True)),
        groups=desc.groups,
        transposed_to=out_size if kind == "deconv" else None,
    )
    dims = desc.weights.dims
    weights = pdx.Memory(pdx.MemoryDesc(dims, "f32", "abx"), w.reshape(dims))
    y = np.empty((batch, *out_size, oc), np.float32)

    ran = []
    for verdict in pdx.explain(desc).verdicts:
        if any(r.kind == "unsupported" for r in verdict.reasons):
            continue
        if verdict.seconds > MAX_SECONDS and verdict.impl != "reference:numpy":
            assert not verdict.accepted, f"{verdict.impl} would take minutes unasked"
            continue
        attr = pdx.Attr(impl=verdict.impl, threads=threads_for(verdict.impl))
        primitive = build(desc, attr)
        if primitive.weights_desc.nbytes > MAX_PACKED_BYTES:
            assert not verdict.accepted, f"{verdict.impl} would exhaust memory unasked"
            continue
        y.fill(np.nan)
        primitive.execute(x, pdx.reorder(weights, primitive.weights_desc), dst=y)
        try:
            assert np.isfinite(y).all(), "some outputs were not written"
            assert_close(y[*points.T], expected)
        except AssertionError as error:
            error.add_note(f"on {verdict.impl}")
            raise
        ran.append(verdict.impl)
    assert "reference:numpy" in ran
