"""The networks of the races: published architectures with random weights, and their inputs."""

from collections.abc import Callable

import torch
import transformers
from torch import nn

PHOTOGRAPH = (1, 3, 224, 224)


class MainOutput(nn.Module):
    """A model of `transformers` that gives one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs = self.model(x)
        return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox (2015), one level a module, for images or volumes."""

    def __init__(self, rank: int, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.rank, (width, *deeper) = rank, widths
        self.encoder = self.two_layers(channels, width)
        self.below = UNet(rank, width, tuple(deeper)) if deeper else None
        if deeper:
            self.pool = self.layer("MaxPool", 2)
            self.enlarge = self.layer("ConvTranspose", deeper[0], width, 2, stride=2)
            self.decoder = self.two_layers(2 * width, width)

    def layer(self, kind: str, *args: int, **keywords: int) -> nn.Module:
        return getattr(nn, f"{kind}{self.rank}d")(*args, **keywords)

    def two_layers(self, channels: int, width: int) -> nn.Module:
        layers = nn.Sequential()
        for inputs in (channels, width):
            layers.append(self.layer("Conv", inputs, width, 3, padding=1))
            layers.extend([self.layer("BatchNorm", width), nn.ReLU()])
        return layers

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = self.encoder(x)
        if self.below is None:
            return skipped
        enlarged = self.enlarge(self.below(self.pool(skipped)))
        return self.decoder(torch.cat([skipped, enlarged], 1))


def published(family: str, head: str = "ForImageClassification", **config) -> Callable:
    def make() -> nn.Module:
        settings = getattr(transformers, f"{family}Config")(**{"num_labels": 1000, **config})
        return MainOutput(getattr(transformers, family + head)(settings))

    return make


def efficientnet_b0() -> nn.Module:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model = published("EfficientNet", **sizes)()
    model.model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses its huge window
    return model


def whisper_encoder() -> nn.Module:
    """Whisper tiny's, on ten seconds of speech."""
    settings = transformers.WhisperConfig(max_source_positions=500)
    return MainOutput(transformers.WhisperModel(settings).encoder)


# Each with the shape of its input.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet50": (published("ResNet"), PHOTOGRAPH),
    "regnet_y": (published("RegNet"), PHOTOGRAPH),
    "mobilenet_v2": (published("MobileNetV2"), PHOTOGRAPH),
    "efficientnet_b0": (efficientnet_b0, PHOTOGRAPH),
    "convnext_tiny": (published("ConvNext", layer_scale_init_value=0.1), PHOTOGRAPH),
    "mobilevit": (published("MobileViT"), (1, 3, 256, 256)),
    "vit_small": (
        published("ViT", hidden_size=384, intermediate_size=1536, num_attention_heads=6),
        PHOTOGRAPH,
    ),
    "deeplab": (
        published("MobileNetV2", "ForSemanticSegmentation", output_stride=8, num_labels=21),
        (1, 3, 257, 257),
    ),
    "unet": (lambda: UNet(2, 3, (32, 64, 128, 256)), (1, 3, 192, 192)),
    "unet3d": (lambda: UNet(3, 1, (16, 32, 64)), (1, 1, 48, 48, 48)),
    "whisper_encoder": (whisper_encoder, (1, 80, 1000)),
    "hifigan": (published("SpeechT5HifiGan", "", upsample_initial_channel=256), (1, 64, 80)),
}


def network(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A model for inference, whose values neither vanish nor grow, and an input."""
    make, shape = NETWORKS[name]
    torch.manual_seed(0)
    model = make().requires_grad_(False)
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0  # it keeps the statistics of the pass below
            weight.fill_(0.6)
            module.bias.fill_(0.25)
        elif isinstance(weight, torch.Tensor) and weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    model.train()(torch.randn(4, *shape[1:]))
    return model.eval(), torch.randn(shape)
