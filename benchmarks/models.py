"""Time two pretrained networks in PyTorch, on primdispatch and in ONNX Runtime.

    pip install ".[torch,examples]" transformers onnx onnxruntime
    python benchmarks/models.py [resnet18] [resnet50] [--batch N] [--rounds N]

The contestants take turns in one process, on the same photograph and with the same threads.
"""

import argparse
import copy
import io
import statistics
import time
import warnings
from collections.abc import Callable

import skimage.data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import primdispatch.torch

CALLS_PER_TURN = 5
PAUSE_SECONDS = 0.15  # for the last contestant's threads to stop spinning
BASELINE = "eager channels-last"


class Block(nn.Module):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        stride = channels // channels_in
        self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(channels_in, channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """With timm's names for its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def resnet18() -> nn.Module:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def resnet50() -> nn.Module:
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


MODELS = {"resnet18": resnet18, "resnet50": resnet50}


def photograph() -> torch.Tensor:
    """scikit-image's cat, normalised as for ImageNet: (1, 3, 224, 224)."""
    pixels = torch.from_numpy(skimage.data.chelsea()[:, 75:375]) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    image = functional.interpolate(pixels.permute(2, 0, 1)[None], 224, mode="area")
    return image.contiguous()


def logits(output) -> torch.Tensor:
    return getattr(output, "logits", output)


def onnx_runtime(model: nn.Module, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """With fixed sizes and all its graph optimisations."""
    import onnxruntime

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def contestants(model: nn.Module, x: torch.Tensor) -> dict[str, Callable[[], object]]:
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    x_last = x.contiguous(memory_format=torch.channels_last)
    start = time.perf_counter()
    optimized = primdispatch.torch.optimize(model, x_last)
    print(f"optimize took {time.perf_counter() - start:.1f} s")
    compiled = torch.compile(last, backend=primdispatch.torch.backend, dynamic=False)
    return {
        "eager": lambda: model(x),
        BASELINE: lambda: last(x_last),
        "optimize": lambda: optimized(x_last),
        "torch.compile back end": lambda: compiled(x_last),
        "ONNX Runtime": onnx_runtime(model, x),
    }


def turn(run: Callable[[], object]) -> float:
    """The median seconds of a few calls, after one that wakes the threads."""
    time.sleep(PAUSE_SECONDS)
    run()
    seconds = []
    for _ in range(CALLS_PER_TURN):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def race(model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    expected, runs = logits(model(x)), contestants(model, x)
    errors = {
        name: (logits(run()) - expected).norm() / expected.norm() for name, run in runs.items()
    }
    results = [{name: turn(run) for name, run in runs.items()} for _ in range(rounds)]
    print(f"{'':<24}{'median ms':>10}{'best ms':>9}{'speed':>7}{'(quartiles)':>14}{'error':>9}")
    for name in runs:
        ms = [result[name] * 1e3 for result in results]
        # Taken within each round, since a shared machine's speed drifts.
        ratios = [result[BASELINE] / result[name] for result in results]
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"{name:<24}{statistics.median(ms):10.1f}{min(ms):9.1f}{middle:7.2f}"
            f"{f'({low:.2f}-{high:.2f})':>14}{errors[name]:9.0e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"default: {' and '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if not set(args.models) <= set(MODELS) or args.batch < 1 or args.rounds < 2:
        parser.error(f"it takes {' or '.join(MODELS)}, a batch of 1 or more, and 2 or more rounds")
    for name in args.models or MODELS:
        print(f"\n{name}, batch {args.batch}, {torch.get_num_threads()} threads")
        with torch.no_grad():
            race(MODELS[name](), photograph().repeat(args.batch, 1, 1, 1), args.rounds)


if __name__ == "__main__":
    main()
