"""Classify a photograph with a pretrained ResNet-18, every convolution on generated code.

    pip install ".[jit,examples]"
    python examples/resnet18.py [IMAGE]

The first run downloads the weights (47 MB) from the Hugging Face hub.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import primdispatch as pdx

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"
GENERATED = ("avx512", "avx2", "neon")

# From the model's config.json.
SIZE = 224
CROP_FRACTION = 0.95
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
BATCH_NORM_EPSILON = 1e-5  # PyTorch's default

Weights = dict[str, np.ndarray]


class Step(NamedTuple):
    name: str
    run: Callable[[], object]  # bound to its source and its output
    plan: pdx.Plan | None = None  # None for pooling


class ResNet18:
    """A list of steps over preallocated nhwc arrays, for one image at a time."""

    def __init__(self, weights: Weights) -> None:
        self.steps: list[Step] = []
        self._weights = weights
        self._image = np.zeros((1, SIZE, SIZE, 3), "float32")

        x = self._conv_bn("conv1", "bn1", self._image, stride=2, post_ops=["relu"])
        x = self._max_pool(x)
        for stage, block in itertools.product((1, 2, 3, 4), (0, 1)):
            x = self._block(f"layer{stage}.{block}", x, stride=2 if stage > 1 and not block else 1)
        x = self._average_pool(x)
        # Not `@`: a BLAS call leaves its threads spinning, which slows the next image's layers.
        self._logits = self._conv(
            "fc", x, weights["fc.weight"][..., None, None], weights["fc.bias"]
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """The 1000 logits of a preprocessed image."""
        self._image[0] = image
        for step in self.steps:
            step.run()
        return self._logits.flatten()

    def _block(self, name: str, x: np.ndarray, stride: int) -> np.ndarray:
        y = self._conv_bn(f"{name}.conv1", f"{name}.bn1", x, stride=stride, post_ops=["relu"])
        if stride > 1:
            x = self._conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", x, stride=stride)
        # Sum adds what `out` holds, so the block's result replaces its shortcut.
        return self._conv_bn(f"{name}.conv2", f"{name}.bn2", y, out=x, post_ops=[pdx.Sum(), "relu"])

    def _conv_bn(self, conv: str, norm: str, x: np.ndarray, **options) -> np.ndarray:
        """Add a convolution, with the batch norm after it folded into its weights and bias."""
        gain, offset, mean, variance = (
            self._weights[f"{norm}.{part}"].astype("float64")
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        kernel = self._weights[f"{conv}.weight"] * scale[:, None, None, None]
        return self._conv(conv, x, kernel, offset - mean * scale, **options)

    def _conv(self, name, x, kernel, bias, out=None, **options) -> np.ndarray:
        padding = kernel.shape[-1] // 2
        plan = pdx.plan_conv(x, kernel, bias, padding=padding, layout="nhwc", **options)
        if out is None:
            out = np.empty(plan.out_shape, plan.out_dtype)
        self.steps.append(Step(name, functools.partial(plan, x, out=out), plan))
        return out

    def _max_pool(self, x: np.ndarray) -> np.ndarray:
        """Add a 3x3 maximum with stride 2 and padding 1: down the columns, then along the rows."""
        n, height, width, channels = x.shape
        rows = np.empty((n, height // 2, width, channels), x.dtype)
        out = np.empty((n, height // 2, width // 2, channels), x.dtype)

        def run() -> None:
            for src, dst in ((x, rows), (rows.swapaxes(1, 2), out.swapaxes(1, 2))):
                np.maximum(src[:, 0::2], src[:, 1::2], out=dst)
                np.maximum(dst[:, 1:], src[:, 1:-1:2], out=dst[:, 1:])

        self.steps.append(Step("max pool", run))
        return out

    def _average_pool(self, x: np.ndarray) -> np.ndarray:
        out = np.empty((len(x), 1, 1, x.shape[-1]), x.dtype)
        self.steps.append(Step("average pool", lambda: x.mean((1, 2), out=out, keepdims=True)))
        return out


def load_weights() -> Weights:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_class_names() -> list[str]:
    config = json.loads(Path(hf_hub_download(CLASS_NAMES_FROM, "config.json")).read_bytes())
    return [config["id2label"][str(index)] for index in range(len(config["id2label"]))]


def load_image(path: Path | None = None) -> np.ndarray:
    """The centre of a photograph, scaled and normalised as in training: (224, 224, 3)."""
    photo = Image.open(path) if path else Image.fromarray(skimage.data.chelsea())
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    side = int(SIZE / CROP_FRACTION)
    square = np.asarray(ImageOps.fit(photo, (side, side), Image.Resampling.BICUBIC))
    start = (side - SIZE) // 2
    pixels = square[start : start + SIZE, start : start + SIZE] / 255
    return ((pixels - MEAN) / STD).astype("float32")


def time_steps(steps: list[Step], passes: int = 20) -> np.ndarray:
    """Each step's median seconds. Whole passes keep the caches as they are in real use."""
    seconds = np.empty((passes, len(steps)))
    for row in seconds:
        for index, step in enumerate(steps):
            start = time.perf_counter()
            step.run()
            row[index] = time.perf_counter() - start
    return np.median(seconds, axis=0)


def print_times(steps: list[Step]) -> None:
    seconds = time_steps(steps)
    print(f"{'layer':<24}{'output':<14}{'implementation':<24}{'ms':>7}")
    for step, spent in zip(steps, seconds, strict=True):
        shape = "x".join(map(str, step.plan.out_shape[1:])) if step.plan else ""
        impl = step.plan.impl if step.plan else "(NumPy)"
        print(f"{step.name:<24}{shape:<14}{impl:<24}{spent * 1e3:7.2f}")
    print(f"{'total':<62}{seconds.sum() * 1e3:7.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="default: scikit-image's cat")
    path = parser.parse_args(argv).image
    if importlib.util.find_spec("llvmlite") is None:
        sys.exit('Generated code needs llvmlite, which is missing: pip install ".[jit,examples]"')
    try:
        image = load_image(path)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")

    names, network = load_class_names(), ResNet18(load_weights())
    logits = network(image)
    print_times(network.steps)
    for step in network.steps:
        if step.plan and not step.plan.impl.endswith(GENERATED):
            print(
                f"\n{step.name} is not on generated code:\n{step.plan.explain()}", file=sys.stderr
            )
            break

    odds = np.exp(logits - logits.max())
    print(f"\ntop class: {names[logits.argmax()]} ({odds.max() / odds.sum():.0%})")


if __name__ == "__main__":
    main()
