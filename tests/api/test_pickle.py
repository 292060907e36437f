"""Plans pickle as their description and weights, and are rebuilt where they are loaded."""

import base64
import copy
import pickle

import numpy as np
import pytest
from support import oracle
from support.cases import typical
from support.layers import assert_same
from support.operations import Case, Product, Transposed
from support.processes import run_python

import primdispatch as pdx


def planned(of, dtype="float32", **attr):
    case = typical("any", of=of).but(dtype=dtype)
    x, w, b = case.data()
    src = case.stored(x).copy()
    make = getattr(pdx, f"plan_{case.function}")
    return make(src, case.stored_weights(w), b, **case.options(), **attr), src


@pytest.mark.parametrize("of", [Case, Transposed, Product])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "post_ops": [pdx.Eltwise("clip", -1, 1)], "max_isa": "numpy"},
        {
            "dtype": "uint8",
            "weights_scale": np.arange(20) / 1e4,
            "src_zero_point": 7,
            "dst_dtype": "s8",
            "max_isa": "numpy",
        },
    ],
    ids=["f32", "bf16", "int8"],
)
def test_a_copy_gives_the_same_bits(of, options):
    plan, src = planned(of, **options)
    for other in (pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        assert (other.impl, other.out_shape) == (plan.impl, plan.out_shape)
        assert_same(other(src), plan(src))
        assert_same(other.for_shape(src.shape)(src), plan(src))


def test_it_holds_the_weights_once_and_neither_source_nor_code():
    w = np.ones((64, 64, 3, 3), "float32")
    plan = pdx.plan_conv(
        np.ones((1, 64, 56, 56), "float32"), w, algorithm="winograd", max_isa="numpy"
    )
    assert len(pickle.dumps(plan)) < w.nbytes + 2000


def test_it_loads_where_there_is_no_jit(tmp_path):
    plan, src = planned(Transposed)
    (tmp_path / "plan").write_bytes(pickle.dumps((plan, src, plan(src))))
    printed = run_python(f"""
        import pickle, sys
        sys.modules["llvmlite"] = None
        plan, src, expected = pickle.load(open({str(tmp_path / "plan")!r}, "rb"))
        print(plan.impl.split(":")[1], abs(plan(src) - expected).max() < 1e-4)
    """)
    assert printed.split() in (["numpy", "True"], ["scipy", "True"])


def test_a_later_format_is_refused_clearly():
    restore, (record,) = planned(Case, max_isa="numpy")[0].__reduce__()
    with pytest.raises(pdx.InvalidArguments, match="format"):
        restore(record | {"format": record["format"] + 1})


# A quantised deconvolution as format 1 stored it. Users keep such files, so never regenerate this.
_FORMAT_1 = """
gASV6wMAAAAAAACMFXByaW1kaXNwYXRjaC5hcGkucGxhbpSMB3Jlc3RvcmWUk5R9lCiMBmZvcm1hdJRLAYwJb3BlcmF0aW9ulIwO
Y29udl90cmFuc3Bvc2WUjANzcmOUSwFLA0sCh5SMBW51bXB5lIwFZHR5cGWUk5SMAnUxlImIh5RSlChLA4wBfJROTk5K/////0r/
////SwB0lGJLBksCSwGHlIeUjAd3ZWlnaHRzlIwWbnVtcHkuX2NvcmUubXVsdGlhcnJheZSMDF9yZWNvbnN0cnVjdJSTlGgJjAdu
ZGFycmF5lJOUSwCFlEMBYpSHlFKUKEsBSwJLAksDh5RoC4wCaTGUiYiHlFKUKEsDaA9OTk5K/////0r/////SwB0lGKJQwz6+/z9
/v8AAQIDBAWUdJRijARiaWFzlGgWaBhLAIWUaBqHlFKUKEsBSwKFlGgLjAJmNJSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sA
dJRiiUMIAACAPwAAgL+UdJRijAhrZXl3b3Jkc5R9lCiMBnN0cmlkZZRLAowHcGFkZGluZ5RLAUsAhpSFlIwOb3V0cHV0X3BhZGRp
bmeUSwCMCGRpbGF0aW9ulEsBjAZncm91cHOUSwGMBmxheW91dJSMA253Y5SMDndlaWdodHNfbGF5b3V0lE6MCWFsZ29yaXRobZSM
BGF1dG+UdYwEYXR0cpR9lCiMCHBvc3Rfb3BzlF2UKIwHZWx0d2lzZZR9lCiMBG5hbWWUjApsZWFreV9yZWx1lIwFYWxwaGGURz/g
AAAAAAAAjARiZXRhlEcAAAAAAAAAAHWGlIwGYmluYXJ5lH2UKIwCb3CUjANhZGSUjAVzaGFwZZRLAoWUjAVkdHlwZZROjAVzY2Fs
ZZRHP/AAAAAAAACMCnplcm9fcG9pbnSUSwB1hpSMA3N1bZR9lChoUEdAAAAAAAAAAGhRSwB1hpRljAlkc3RfZHR5cGWUjAJzOJSM
CXNyY19zY2FsZZRHP+AAAAAAAACMDXdlaWdodHNfc2NhbGWURz/QAAAAAAAAR0AAAAAAAAAAhpSMCWRzdF9zY2FsZZRHP+AAAAAA
AACMDnNyY196ZXJvX3BvaW50lEsDjBJ3ZWlnaHRzX3plcm9fcG9pbnSUTowOZHN0X3plcm9fcG9pbnSUTowEaW1wbJROjARza2lw
lCmMCmhldXJpc3RpY3OUjAdkZWZhdWx0lIwHdGhyZWFkc5ROjAdtYXhfaXNhlE6MC21heF9zY3JhdGNolE6MBmZwbWF0aJSMBnN0
cmljdJSMDWRldGVybWluaXN0aWOUiYwGZW5naW5llE51dYWUUpQu
"""


def test_a_plan_stored_in_format_1_still_loads():
    plan = pickle.loads(base64.b64decode(_FORMAT_1))
    x, w = np.arange(6, dtype="uint8").reshape(1, 3, 2), np.arange(-6, 6).reshape(2, 2, 3)
    sums = oracle.conv_transpose(x.mT - 3.0, w.swapaxes(0, 1), stride=(2,), padding=((1, 0),)).mT
    y = oracle.post_op("leaky_relu", sums * 0.5 * [0.25, 2] + [1, -1], 0.5) + np.array([3, 4]) + 2
    out = np.ones(plan.out_shape, "int8")
    assert_same(plan(x, out, [np.float32([3, 4])]), oracle.requantise(y, "int8", 0.5))
