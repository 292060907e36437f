"""Hypothesis strategies for convolutions, in families that each suit some algorithm."""

import oracle
from cases import Case
from hypothesis import strategies as st

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")

_ONE = st.just(1)
_CHANNELS = st.sampled_from([5, 1, 2, 3, 8, 13, 16, 17, 33])
_STEPS = st.sampled_from([1, 1, 2, 3])
_POST_OPS = st.one_of(
    st.sampled_from(list(oracle.ELTWISE)),
    st.just("sum"),
    st.tuples(
        st.sampled_from([name for name in oracle.BINARY if name != "div"]),
        st.sampled_from(["full", "channel", "scalar", "row"]),
    ),
)


@st.composite
def _family(
    draw,
    dtypes,
    *,
    ranks=(2, 1, 3),
    channels=None,
    groups=(1, 1, 2, 3),
    taps=(3, 1, 2, 4, 5),
    steps=_STEPS,
    most_padding=4,
):
    rank = draw(st.sampled_from(ranks))
    axes = []
    for axis in range(rank):
        kernel, stride, dilation = draw(st.sampled_from(taps)), draw(steps), draw(steps)
        if rank == 3 and axis < 2:
            kernel = min(kernel, 3)
        before, after = (draw(st.integers(-2, most_padding)) for _ in range(2))
        least = max(1, (kernel - 1) * dilation + 1 - before - after)
        size = least + draw(st.integers(0, 40 // rank if axis == rank - 1 else 24 // rank**2 + 2))
        axes.append((size, kernel, stride, dilation, (before, after)))
    size, kernel, stride, dilation, padding = zip(*axes, strict=True)
    return Case(
        *draw(st.tuples(_CHANNELS, _CHANNELS) if channels is None else st.sampled_from(channels)),
        size,
        kernel,
        groups=draw(st.sampled_from(groups)),
        batch=draw(st.integers(1, 3)),
        stride=stride,
        dilation=dilation,
        padding=padding,
        mode=draw(st.sampled_from(("zeros",) * 4 + MODES)),
        channels_last=draw(st.booleans()),
        weights_layout=draw(st.sampled_from(["oix", "oxi", "xio"])),
        bias=draw(st.booleans()),
        post_ops=tuple(draw(st.lists(_POST_OPS, max_size=2))),
        dtype=draw(st.sampled_from(dtypes)),
        planned=draw(st.booleans()),
    )


_FAMILIES = {
    "any": {},
    "planar": {"channels": [(3, 3), (1, 1), (1, 4), (3, 1), (2, 5), (3, 8)], "groups": (1, 1, 3)},
    "depthwise": {"channels": [(1, 1), (1, 1), (1, 2), (1, 3)], "groups": (19, 2, 8, 16, 35)},
    "grouped": {"channels": [(4, 4), (2, 2), (8, 8), (4, 2), (2, 4), (3, 3)], "groups": (5, 2, 8)},
    "winograd": {"ranks": (2,), "groups": (1,), "taps": (3,), "steps": _ONE},
    "fft": {"channels": [(2, 3), (1, 1), (4, 2)], "taps": (7, 1, 4, 12)},
    "pointwise": {"taps": (1,), "most_padding": 0},
}


def problems(algorithm="any", dtypes=("float32",)):
    """A specialist gets its own family, and a generalist every family."""
    if algorithm in _FAMILIES:
        return _family(dtypes, **_FAMILIES[algorithm])
    return st.one_of([_family(dtypes, **family) for family in _FAMILIES.values()])
