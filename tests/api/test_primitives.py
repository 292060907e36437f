"""The descriptor API: `Convolution` and `execute`."""

import attrs
import numpy as np
import pytest
from support import oracle
from support.cases import assert_close, entries, normal

import primdispatch as pdx

X, W, B = normal(2, 10, 7, 8), normal(12, 10, 3, 3) / 9, normal(12)
Y = oracle.conv(X, W, B, padding=((1, 1), (1, 1)))
TEXT = "ic10oc12_ih7kh3ph1_iw8kw3pw1"


def stored(values, desc):
    return pdx.reorder(pdx.Memory(pdx.MemoryDesc(values.shape, "f32", "abx"), values), desc)


def logical(memory):
    return np.asarray(pdx.reorder(memory, pdx.MemoryDesc(memory.desc.dims, "f32", "abx")))


def primitive(src="any", weights="any", dst="any", **attr):
    tags = [(X, src), (W, weights), (Y, dst), (B, "x")]
    tensors = (pdx.MemoryDesc(values.shape, "f32", tag) for values, tag in tags)
    return pdx.Convolution(pdx.ConvDesc(*tensors, padding_l=1), pdx.Attr(**attr))


@pytest.mark.parametrize("entry", entries("winograd", "indirect_gemm", "im2col_gemm", "reference"))
@pytest.mark.parametrize(
    "tags",
    [
        ("any", "any", "any"),
        ("nchw", "oihw", "nhwc"),
        ("nhwc", "hwio", "nchw"),
        ("nChw8c", "OIhw8i8o", "nChw16c"),
        ("chwn", "iohw", "cnhw"),
    ],
    ids="-".join,
)
def test_every_tag_executes(entry, tags):
    p = primitive(*tags, impl=entry, post_ops=[pdx.Sum(), pdx.Binary("mul", (12, 1, 1))])
    old, factors = normal(*Y.shape), normal(12, 1, 1)
    dst = stored(old, p.dst_desc)
    p.execute(stored(X, p.src_desc), stored(W, p.weights_desc), B, dst, operands=[factors])
    assert_close(logical(dst), (Y + old) * factors)
    np.testing.assert_array_equal(dst, stored(logical(dst), p.dst_desc))  # the filler is still 0
    assert p.impl == p.report.chosen == entry


@pytest.mark.parametrize("text", ["g2ic4oc6iw19kw3sw2dw1pw2", "g3ic9oc3id6kd2pd1"])
@pytest.mark.filterwarnings("ignore:max_scratch")
def test_blocked_tensors_are_cut_into_bands(text):
    desc = pdx.ConvDesc.parse(text, "aBx8b")
    p = pdx.Convolution(desc, pdx.Attr(max_isa="numpy", max_scratch=2000))
    x, w, dst = normal(*desc.src.dims), normal(*desc.weights.dims), pdx.Memory(p.dst_desc)
    p.execute(src=stored(x, p.src_desc), weights=stored(w, p.weights_desc), dst=dst)
    expected = oracle.conv(
        x,
        np.concatenate(w),
        stride=desc.strides,
        dilation=[dilate + 1 for dilate in desc.dilates],
        padding=list(zip(desc.padding_l, desc.padding_r, strict=True)),
        groups=desc.groups,
    )
    assert_close(logical(dst), expected)


def test_any_data_resolves_to_a_plain_tag_that_takes_arrays():
    p = primitive()
    assert (p.src_desc.tag, p.dst_desc.tag, p.bias_desc.tag) == ("nhwc", "nhwc", "x")
    y = np.empty((2, 7, 8, 12), "float32")
    assert p.execute(X.transpose(0, 2, 3, 1), stored(W, p.weights_desc), B, y) is y
    assert_close(y, Y.transpose(0, 2, 3, 1))


def test_a_primitive_holds_no_weights():
    p, w, y = primitive("nchw", "oihw", "nchw"), np.zeros_like(W), np.empty(Y.shape, "float32")
    p.execute(X, w, B, y)
    w[...] = W
    assert_close(p.execute(X, w, B, y), Y)


def test_packed_weights_in_a_descriptor_choose_an_entry_that_reads_them():
    first = primitive(impl="winograd:numpy")
    second = pdx.Convolution(attrs.evolve(first.report.desc, weights=first.weights_desc))
    assert (second.impl, second.weights_desc) == (first.impl, first.weights_desc)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("src", X[:1]),
        ("src", X.astype("float64")),
        ("src", pdx.Memory(pdx.MemoryDesc(X.shape, "f32", "nhwc"))),
        ("weights", W),
        ("weights", pdx.Memory(pdx.MemoryDesc(W.shape, "f32", "oihw"), W)),
        ("bias", None),
        ("bias", B[1:]),
        ("dst", None),
        ("dst", Y),
        ("dst", np.broadcast_to(np.float32(0), Y.shape)),
        ("operands", [B]),
    ],
)
def test_a_wrong_tensor_is_named_before_any_write(name, value):
    p, y = primitive("nchw", "any", "nchw"), np.zeros(Y.shape, "float32")
    tensors = {"src": X, "weights": stored(W, p.weights_desc), "bias": B, "dst": y}
    with pytest.raises(pdx.InvalidArguments, match=name):
        p.execute(**tensors | {name: value})
    assert not y.any()


def test_weights_packed_for_another_entry_are_refused():
    p, other = primitive(impl="im2col_gemm"), primitive(impl="winograd:numpy")
    with pytest.raises(pdx.InvalidArguments, match="weights"):
        p.execute(pdx.Memory(p.src_desc), stored(W, other.weights_desc), B, pdx.Memory(p.dst_desc))


@pytest.mark.parametrize("function", [pdx.explain, pdx.Convolution])
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([TEXT], "desc"),
        ([pdx.ConvDesc.parse(TEXT), {"threads": 1}], "attr"),
        ([pdx.ConvDesc.parse(TEXT), pdx.Attr(dst_dtype="f64")], "dst_dtype"),
        ([pdx.ConvDesc.parse(TEXT), pdx.Attr(post_ops=pdx.Binary("add", (5,)))], "post_ops"),
    ],
)
def test_bad_arguments_are_named(function, arguments, name):
    with pytest.raises(pdx.InvalidArguments, match=name):
        function(*arguments)
