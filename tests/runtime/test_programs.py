"""Several primitives in one program."""

import numpy as np
import pytest
from support import oracle
from support.cases import RUNNABLE, assert_close, is_generated, normal

import primdispatch as pdx
from primdispatch.api.binder import Bound
from primdispatch.backends.cpu.jit import pool
from primdispatch.core.program import Program
from primdispatch.core.view import Form, View
from primdispatch.ops.arguments import Arguments
from primdispatch.ops.convolution.arguments import CONV
from primdispatch.ops.pooling.arguments import MAX_POOL


@pytest.mark.skipif(not any(map(is_generated, RUNNABLE)), reason="no generated code can run here")
def test_two_convolutions_and_a_pooling_are_one_native_launch(monkeypatch):
    x, first, second = normal(1, 20, 20, 16), normal(32, 16, 3, 3) / 12, normal(8, 32, 1, 1) / 6
    window = {"stride": 1, "padding": 0, "dilation": 1, "layout": "nhwc"}
    conv = window | {"groups": 1, "weights_layout": None, "algorithm": "auto"}
    halving = window | {"kernel_size": 2, "stride": 2, "ceil_mode": False, "output_size": None}
    layers = [(CONV, conv, first), (MAX_POOL, halving, None), (CONV, conv, second)]

    program = value = None
    for function, keywords, weights in layers:
        forms = {"src": Form.of(value or x)}
        if weights is not None:
            forms["weights"] = Form.of(weights)
        bound = Bound(function, Arguments(forms, keywords, pdx.Attr(), one_call=False))
        program = program or Program(bound.binding.primitive.engine)
        views = {"src": value or program.argument(Form.of(x))}
        if weights is not None:
            views["packed"] = View.of(bound.binding.packed(weights))
        result = bound.description.results["dst"]
        value = program.argument(result) if weights is second else program.allocate(*result[:2])
        bound.binding.lower(views | {"dst": value}, program)
    run, y = program.engine.load(program), np.empty(value.shape, "f4")

    launches, launch = [], pool._pool.launch
    monkeypatch.setattr(pool._pool, "launch", lambda words: launches.append(launch(words)))
    run(x, y)
    assert len(launches) == 1
    largest = oracle.conv(np.moveaxis(x, -1, 1), first).reshape(1, 32, 9, 2, 9, 2).max((3, 5))
    assert_close(np.moveaxis(y, -1, 1), oracle.conv(largest, second))
