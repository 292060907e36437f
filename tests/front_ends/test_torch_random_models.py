"""Seeded random programs, with shared values, views, writes, noise and state, beside eager."""

import pytest
from support.torch_models import open_only
from support.torch_random import check

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("seed", range(12))
def test_it_follows_eager_pytorch(seed, monkeypatch):
    open_only(monkeypatch, *([0] if seed == 3 else []))
    check(seed, on_the_back_end=seed >= 8, max_isa=None if seed == 0 else "numpy")
