"""Descriptors and attributes are checked, frozen values."""

import pickle

import attrs
import ml_dtypes
import numpy as np
import pytest

import primdispatch as pdx
from primdispatch import MemoryDesc


def conv_desc(**changes):
    tensors = {
        "src": MemoryDesc((1, 4, 8, 8)),
        "weights": MemoryDesc((6, 4, 3, 3)),
        "dst": MemoryDesc((1, 6, 6, 6)),
    }
    return pdx.ConvDesc(**tensors | changes)


@pytest.mark.parametrize(
    ("one", "same"),
    [
        (MemoryDesc([2, 3], np.float32, "ab"), MemoryDesc((2, 3), "f32", "nc")),
        (MemoryDesc((2,), ml_dtypes.bfloat16, "x"), MemoryDesc(np.array([2]), "bf16", "a")),
        (conv_desc(), conv_desc(strides=[1, 1], dilates=(0, 0), padding_r=0)),
        (pdx.Attr(post_ops=["relu"]), pdx.Attr(post_ops=pdx.Eltwise("relu"), skip=[])),
        (pdx.Eltwise("leaky_relu"), pdx.Eltwise("leaky_relu", 0.01)),
        (pdx.Binary("add", [1, 3]), pdx.Binary("add", (1, 3), scale=1)),
        (pdx.Sum(), pdx.Sum(1, 0)),
    ],
)
def test_they_are_frozen_values(one, same):
    assert one == same == pickle.loads(pickle.dumps(one))
    assert hash(one) == hash(same)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        setattr(one, attrs.fields(type(one))[0].name, None)


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"strides": (2, 3)}, (3, 2)),
        ({"dilates": (1, 0)}, (4, 6)),
        ({"padding_l": (1, 2)}, (8, 10)),
        ({"padding_l": (-1, 9), "padding_r": (0, -8)}, (5, 7)),
        ({"weights": MemoryDesc((2, 3, 2, 1, 8))}, (8, 1)),
    ],
)
def test_output_sizes(changes, size):
    assert conv_desc(dst=MemoryDesc((1, 6, *size)), **changes).dst.dims[2:] == size
    with pytest.raises(pdx.InvalidArguments, match="dst"):
        conv_desc(**changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("src", (1, 4, 8, 8)),
        ("src", MemoryDesc((1, 4))),
        ("src", MemoryDesc((1, 5, 8, 8))),
        ("src", MemoryDesc((1, 4, 0, 8))),
        ("weights", MemoryDesc((6, 4, 3))),
        ("weights", MemoryDesc((6, 4, 9, 3))),
        ("weights", MemoryDesc((6, 4, 0, 3))),
        ("dst", MemoryDesc((2, 6, 6, 6))),
        ("bias", MemoryDesc((5,))),
        ("strides", 0),
        ("strides", (1, 1, 1)),
        ("dilates", -1),
        ("padding_l", 0.5),
        ("padding_r", "same"),
        ("prop_kind", "sideways"),
        ("algorithm", "fft"),
    ],
)
def test_a_bad_convolution_names_the_argument(name, value):
    with pytest.raises(pdx.InvalidArguments, match=name):
        conv_desc(**{name: value})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("dims", [(), 3, (1, -1), (1.0,), (1,) * 7, (2**30, 2**30)]),
        ("dtype", ["f8", None, np.complex64, 3]),
        ("tag", ["", None, "ncw", "nchh", "nchw8c", "nChw", "nChw0c", "nChw8h", "axxb", "packed"]),
    ],
)
def test_a_bad_memory_descriptor_names_the_argument(name, values):
    for value in values:
        with pytest.raises(pdx.InvalidArguments, match=name):
            MemoryDesc(**{"dims": (1, 2, 3, 4), name: value})


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (pdx.Eltwise, ["swoosh"], "swoosh"),
        (pdx.Eltwise, ["tanh", 2], "alpha"),
        (pdx.Eltwise, ["elu", 1, 2], "beta"),
        (pdx.Eltwise, ["relu", np.nan], "alpha"),
        (pdx.Eltwise, ["clip", 2, 1], "alpha"),
        (pdx.Sum, ["1"], "scale"),
        (pdx.Sum, [10**400], "scale"),
        (pdx.Sum, [1, 0.5], "zero_point"),
        (pdx.Binary, ["pow"], "pow"),
        (pdx.Binary, ["add", (-1,)], "shape"),
        (pdx.Binary, ["add", None, "f8"], "dtype"),
    ],
)
def test_a_bad_post_op_names_the_argument(kind, arguments, name):
    with pytest.raises(pdx.InvalidArguments, match=name):
        kind(*arguments)
