"""Other sizes on one graph: the tape's arithmetic, and confs that serve smaller arrays."""

import contextlib
import operator
import random

import numpy as np
import pytest
from support import oracle
from support.cases import runnable
from support.layers import assert_close, normal
from support.operations import Case, Product, Transposed

import primdispatch as pdx
from primdispatch.graph import primitives
from primdispatch.graph.sizes import Tape, resolved

OPERATORS = (operator.add, operator.sub, operator.mul, operator.floordiv)


def test_sizes_compute_as_integers_do():
    def formula(seed, *inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(8):
            function, number = rng.choice(OPERATORS), rng.choice([-3, -1, 1, 2, 4])
            other = number if function is operator.floordiv else rng.choice([number, *values])
            values.append(function(rng.choice(values[-2:]), other))
            values.append(rng.choice([-values[-1], number - values[-1], values[-1]]))
        return values

    for seed in range(300):
        tape = Tape()
        sizes = formula(seed, tape.input(7), tape.input(12))
        assert resolved(sizes, tape.values_for([23, 5])) == formula(seed, 23, 5)


def test_a_padded_window_gives_back_the_same_size():
    length = Tape().input(20)
    assert (length + 4 - 5) // 1 + 1 is (2 * length + 1) // 2 is length


def first_accepted(layers, entry, shapes):
    for ours, exact, channels in layers:
        with contextlib.suppress(pdx.Unimplemented):
            return pdx.plan(ours, normal(*shapes(channels)[0]), impl=entry), exact, channels
    pytest.fail(f"{entry} accepts none of the layers")


def check_smaller(monkeypatch, layers, entry, shapes):
    """Plan for the first shape and run the others. It gives the times that the entry was asked."""
    net, exact, channels = first_accepted(layers, entry, shapes)
    asked, choose_like = [], primitives.choose_like
    monkeypatch.setattr(primitives, "choose_like", lambda *a: asked.append(a) or choose_like(*a))
    for shape in shapes(channels)[1:]:
        x = normal(*shape)
        assert_close(net(x), exact(x))
    return asked


def images(channels):
    """An odd change ends a strided window elsewhere. A narrow image may fit in one tile."""
    sizes = [(3, 13, 14), (3, 13, 12), (2, 11, 14), (3, 12, 13), (3, 13, 6), (3, 7, 14), (3, 9, 10)]
    return [(batch, channels, *size) for batch, *size in sizes]


def convolutions(transposed):
    ours, exact = (
        (pdx.conv_transpose, oracle.conv_transpose) if transposed else (pdx.conv, oracle.conv)
    )
    for channels, groups, taps, stride in [
        (16, 1, 3, 2),
        (16, 1, 3, 1),
        (16, 1, 1, 1),
        (16, 16, 3, 2),
        (32, 8, 3, 1),
    ]:
        w = normal(channels, channels // groups, taps, taps)
        plain = oracle.swap_channels(w, groups) if transposed else w
        window = {"stride": (stride,) * 2, "padding": ((taps // 2,) * 2,) * 2, "groups": groups}
        yield (
            lambda x, w=w, window=window: np.maximum(ours(x, w, **window), 0),
            lambda x, w=plain, window=window: np.maximum(exact(x, w, **window), 0),
            channels,
        )


@pytest.mark.parametrize("entry", runnable(Case))
def test_a_convolution_s_conf_serves_smaller_images(entry, monkeypatch):
    assert len(check_smaller(monkeypatch, convolutions(False), entry, images)) <= 1


@pytest.mark.parametrize("entry", runnable(Transposed))
def test_a_deconvolution_s_conf_serves_smaller_images(entry, monkeypatch):
    assert not check_smaller(monkeypatch, convolutions(True), entry, images)


@pytest.mark.parametrize("entry", runnable(Product))
def test_a_matmul_s_conf_serves_fewer_rows(entry, monkeypatch):
    w = normal(40, 24)
    layers = [(lambda x: x @ w + x[..., :24], lambda x: oracle.matmul(x, w) + x[..., :24], 40)]

    def rows(channels):
        return [(1, count, channels) for count in (4, 3, 2)]

    assert not check_smaller(monkeypatch, layers, entry, rows)
