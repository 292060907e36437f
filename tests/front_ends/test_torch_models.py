"""Pretrained networks through `optimize`."""

import importlib
from pathlib import Path

import pytest
from support import need, unavailable
from support.torch_models import torch

from primdispatch.torch import optimize

pytestmark = [pytest.mark.torch, pytest.mark.model]

EGYPTIAN_CAT, TABBY, TIGER_CAT = 285, 281, 282


@pytest.mark.parametrize(("name", "convolutions"), [("resnet18", 20), ("resnet50", 53)])
@torch.no_grad()
def test_logits_agree_with_pytorch(name, convolutions, monkeypatch):
    need("huggingface_hub", "safetensors", "skimage", "transformers")
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    models = importlib.import_module("models")
    try:
        model = models.MODELS[name]()
    except OSError as error:
        unavailable(f"cannot download the model: {error}")
    cat = models.photograph()
    fast = optimize(model, cat)
    for x in (cat[..., 8:-8, 3:], cat):
        actual, expected = fast(x), model(x)
        assert type(actual) is type(expected)
        actual, expected = models.logits(actual), models.logits(expected)
        assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert actual.argmax() in (EGYPTIAN_CAT, TABBY, TIGER_CAT)

    layers = fast.explain().layers
    assert sum(bool(layer.impl) for layer in layers) == convolutions
    left = {operation for layer in layers if not layer.impl for operation in layer.operations}
    assert left <= {"max_pool2d", "adaptive_avg_pool2d", "mean", "flatten", "linear"}
