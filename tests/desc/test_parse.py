"""`ConvDesc.parse`, against the rules and examples of benchdnn's grammar."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import primdispatch as pdx

parse = pdx.ConvDesc.parse


def axes(d):
    """(i, o, k, s, d, pl, pr) of each axis."""
    sizes = (d.src.dims[2:], d.dst.dims[2:], d.kernel)
    return list(zip(*sizes, d.strides, d.dilates, d.padding_l, d.padding_r, strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ic32oc13_ih13oh12kh3ph0", [(13, 12, 3, 1, 0, 0, 1)] * 2),
        ("g2_ic32oc32_id17kd2", [(17, 16, 2, 1, 0, 0, 0)] * 3),
        ("ic17oc17_iw8ow4kw1pw0sw2", [(8, 4, 1, 2, 0, 0, -1)]),
        (
            "mb1_g16ic16oc16_ih15oh7kh6sh2ph3_iw10ow10kw3",
            [(15, 7, 6, 2, 0, 3, 0), (10, 10, 3, 1, 0, 1, 1)],
        ),
        ("ic1oc64_ih55oh18kh30sh3ph29dh2", [(55, 18, 30, 3, 2, 29, 55)] * 2),
        ("ic1oc1ih56kh3sh2ph1", [(56, 28, 3, 2, 0, 1, 0)] * 2),
        ("ic1oc1ih8kh3sh2iw8kw3", [(8, 3, 3, 2, 0, 0, -1), (8, 6, 3, 1, 0, 0, 0)]),
        ("ic1oc1iw8ow4kw1sw2", [(8, 4, 1, 2, 0, 0, -1)]),  # -1 / 2 is 0, as in C
        ("ic1oc1iw2kw3sw2", [(2, 1, 3, 2, 0, 0, 1)]),
        ("kw9iw5oc1ic1kw3ow0_sh1ih0", [(5, 3, 3, 1, 0, 0, 0)]),
        ('ic1oc1iw5kw3n"kw5_is:the*3"', [(5, 3, 3, 1, 0, 0, 0)]),
    ],
)
def test_axes(text, expected):
    assert axes(parse(text)) == expected


def test_defaults():
    desc = parse("ic4oc6ih8kh3")
    assert (desc.src, desc.bias) == (pdx.MemoryDesc((2, 4, 8, 8), "f32", "any"), None)
    assert desc.weights == pdx.MemoryDesc((6, 4, 3, 3), "f32", "any")


@pytest.mark.parametrize(("groups", "dims"), [("g1", (1, 6, 4, 3)), ("g2", (2, 3, 2, 3))])
def test_writing_g_gives_the_weights_a_group_axis(groups, dims):
    assert parse(groups + "ic4oc6iw8kw3").weights.dims == dims


@pytest.mark.parametrize("axis", ["iw8kw3", "ih8kh3", "id8kd3"])
def test_the_tag_is_the_datas_at_any_rank(axis):
    desc = parse("ic4oc6" + axis, tag="nhwc", algorithm="direct")
    assert desc.dst == pdx.MemoryDesc(desc.dst.dims, "f32", "axb")
    assert (desc.weights.tag, desc.algorithm) == ("any", "direct")


@pytest.mark.parametrize(
    "text",
    [
        *("", "_ic1oc1ih8kh3", "ic1__oc1ih8kh3", "ic1oc1ih8kh3zz1", "ic1oc1ih8kh", "ic1oc1"),
        *("ic1oc1ih8kh3ph-1", "g0ic1oc1ih8kh3", "ic1oc1ih8kh3sh0", "oc1ih8kh3", "ic1oc0ih8kh3"),
        *("ic1oc1ih8kh3kw5", "ic1oc1id8kd3ih8kh3", "ic1oc1ih2kh9", "g2ic3oc4ih8kh3", None),
        pytest.param("ic1oc1kh3ih" + "9" * 3000, id="huge number"),
        pytest.param("ic1" * 9999, id="long"),
    ],
)
def test_errors_are_short_and_name_the_descriptor(text):
    with pytest.raises(pdx.InvalidArguments, match="descriptor") as error:
        parse(text)
    assert len(str(error.value)) < 300


@st.composite
def _axis(draw):
    size, out, kernel, stride = (draw(st.integers(1, most)) for most in (99, 99, 9, 4))
    dilate, before = draw(st.integers(0, 3)), draw(st.integers(0, 9))
    total = (out - 1) * stride + (kernel - 1) * (dilate + 1) + 1 - size
    return (size, out, kernel, stride, dilate, before, total - before)


@given(st.lists(_axis(), min_size=1, max_size=3), st.randoms())
def test_keys_in_any_order_parse_and_print_back(expected, random):
    pairs = ["g2", "mb3", "ic4", "oc6"]
    for letter, values in zip("dhw"[-len(expected) :], expected, strict=True):
        pairs += [f"{key}{letter}{n}" for key, n in zip("ioksdp", values[:-1], strict=True)]
    random.shuffle(pairs)
    desc = parse("".join(pair + random.choice(["", "_"]) for pair in pairs))
    assert axes(desc) == expected
    assert parse(str(desc)) == desc


def test_a_deduced_crop_prints_as_a_valid_descriptor():
    desc = parse("ic2oc2iw9ow1kw2")
    assert (desc.padding_l, parse(str(desc))) == ((-3,), desc)


_KEYS = st.sampled_from(
    ["g", "mb", "ic", "x", "_", "-", "٣", *(k + x for k in "iokspd" for x in "dhw")]
)
_NUMBERS = st.sampled_from(["", 0, 1, 2, 3, 20, 2**39, 2**64])


@given(st.lists(st.tuples(_KEYS, _NUMBERS), max_size=4))
def test_any_text_is_invalid_or_prints_back(pairs):
    try:
        desc = parse("ic2oc2iw9kw2" + "".join(f"{key}{number}" for key, number in pairs))
    except pdx.InvalidArguments:
        return
    assert parse(str(desc)) == desc
