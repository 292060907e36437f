"""Classify a photograph with a pretrained ResNet-18, as one fused program.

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
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import primdispatch as pdx

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"

# From the model's config.json.
SIZE = 224
CROP_FRACTION = 0.95
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
BATCH_NORM_EPSILON = 1e-5  # PyTorch's default

Weights = dict[str, np.ndarray]


def resnet18(weights: Weights, image: np.ndarray) -> np.ndarray:
    """The 1000 logits of a preprocessed (height, width, 3) image."""

    def conv_bn(conv: str, norm: str, x: np.ndarray, stride: int = 1) -> np.ndarray:
        gain, offset, mean, variance = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        kernel, scale = weights[f"{conv}.weight"], gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        y = pdx.conv(x, kernel, stride=stride, padding=kernel.shape[-1] // 2, layout="nhwc")
        return (y - mean) * scale + offset

    x = np.maximum(conv_bn("conv1", "bn1", image, stride=2), 0)
    x = pdx.max_pool(x, 3, stride=2, padding=1, layout="nhwc")
    for stage, block in itertools.product((1, 2, 3, 4), (0, 1)):
        name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
        y = np.maximum(conv_bn(f"{name}.conv1", f"{name}.bn1", x, stride), 0)
        if stride > 1:
            x = conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        x = np.maximum(conv_bn(f"{name}.conv2", f"{name}.bn2", y) + x, 0)
    return x.mean(axis=(0, 1)) @ weights["fc.weight"].T + weights["fc.bias"]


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

    names, network = (
        load_class_names(),
        pdx.plan(functools.partial(resnet18, load_weights()), image),
    )
    logits = network(image)
    print(network.profile(image))

    odds = np.exp(logits - logits.max())
    print(f"\ntop class: {names[logits.argmax()]} ({odds.max() / odds.sum():.0%})")


if __name__ == "__main__":
    main()
