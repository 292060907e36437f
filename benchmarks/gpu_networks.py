"""Whole f16 networks for gpu.py. Each is written once, for `plan` and for PyTorch."""

import numpy as np
import scipy.special
import torch
from torch.nn import functional

import primdispatch as pdx


class Ours:
    """The operations on traced arrays. Parameters are seeded, and made in the order of use."""

    def __init__(self):
        self._parameters, self._used, self._random = [], 0, np.random.default_rng(0)

    def run(self, network, x):
        self._used = 0
        return network(self, x)

    def parameter(self, *shape, mean=0.0, spread=None):
        if self._used == len(self._parameters):
            values = self._random.standard_normal(shape, np.float32)
            values = mean + values * (spread or np.prod(shape[1:]).item() ** -0.5)
            self._parameters.append(self.placed(values.astype(np.float16)))
        self._used += 1
        return self._parameters[self._used - 1]

    def placed(self, values):
        return values

    def unit(self, x, outputs, taps=3, stride=1, groups=1, act="relu"):
        """A convolution, a batch norm and an activation."""
        w = self.parameter(outputs, int(x.shape[1]) // groups, taps, taps)
        scale, shift = (self.parameter(outputs, mean=mean, spread=0.1) for mean in (1, 0.1))
        y = self.conv2d(x, w, stride=stride, padding=taps // 2, groups=groups)
        return self.act(y * scale[:, None, None] + shift[:, None, None], act)

    def conv(self, x, outputs, taps=1):
        w, bias = self.parameter(outputs, int(x.shape[1]), taps, taps), self.bias(outputs)
        return self.conv2d(x, w, bias, stride=taps)

    def dense(self, x, outputs):
        return self.linear(x, self.parameter(outputs, int(x.shape[-1])), self.bias(outputs))

    def norm(self, x):
        width = int(x.shape[-1])
        return self.layer_norm(
            x, (width,), self.parameter(width, mean=1, spread=0.1), self.bias(width)
        )

    def bias(self, count):
        return self.parameter(count, spread=0.1)

    def act(self, x, name):
        return {
            None: lambda: x,
            "relu": lambda: np.maximum(x, 0),
            "relu6": lambda: np.clip(x, 0, 6),
            "sigmoid": lambda: scipy.special.expit(x),
            "silu": lambda: x * scipy.special.expit(x),
            "gelu": lambda: 0.5 * x * (1 + scipy.special.erf(x * 0.5**0.5)),
        }[name]()

    def linear(self, x, w, bias):
        return x @ w.T + bias

    conv2d, max_pool, resize = map(staticmethod, (pdx.conv, pdx.max_pool, pdx.resize))
    layer_norm, attention, join = map(staticmethod, (pdx.layer_norm, pdx.attention, np.concatenate))


class Reference(Ours):
    """The same in PyTorch and f32, to check the results."""

    def placed(self, values):
        return torch.from_numpy(values).to("cuda", torch.float32)

    def act(self, x, name):
        return getattr(functional, name)(x) if name else x

    conv2d, max_pool = map(staticmethod, (functional.conv2d, functional.max_pool2d))
    resize, linear = map(staticmethod, (functional.interpolate, functional.linear))
    layer_norm, join = map(staticmethod, (functional.layer_norm, torch.cat))
    attention = staticmethod(functional.scaled_dot_product_attention)


def resnet50(ops, x):
    x = ops.max_pool(ops.unit(x, 64, 7, 2), 3, stride=2, padding=1)
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            stride = 2 if width > 64 and not index else 1
            skip = x if index else ops.unit(x, 4 * width, 1, stride, act=None)
            y = ops.unit(ops.unit(x, width, 1), width, 3, stride)
            x = ops.act(ops.unit(y, 4 * width, 1, act=None) + skip, "relu")
    return ops.dense(x.mean((2, 3)), 1000)


def _inverted_residuals(ops, x, stages, act, excites):
    """Each stage is (expansion, outputs, blocks, stride, taps)."""
    x = ops.unit(x, 32, 3, 2, act=act)
    for expansion, outputs, count, stride, taps in stages:
        for index in range(count):
            inputs = int(x.shape[1])
            width = inputs * expansion
            y = ops.unit(x, width, 1, act=act) if expansion > 1 else x
            y = ops.unit(y, width, taps, 1 if index else stride, width, act)
            if excites:
                squeezed = ops.act(ops.conv(y.mean((2, 3))[..., None, None], inputs // 4), act)
                y = y * ops.act(ops.conv(squeezed, width), "sigmoid")
            y = ops.unit(y, outputs, 1, act=None)
            x = y + x if index else y
    return ops.dense(ops.unit(x, 1280, 1, act=act).mean((2, 3)), 1000)


def mobilenet_v2(ops, x):
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)]
    stages += [(6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)]
    return _inverted_residuals(ops, x, stages, "relu6", excites=False)


def efficientnet_b0(ops, x):
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    return _inverted_residuals(ops, x, stages, "silu", excites=True)


def unet(ops, x):
    skips = []
    for width in (16, 32, 64, 128):
        x = ops.max_pool(x, 2) if skips else x
        skips.append(x := ops.unit(ops.unit(x, width), width))
    for skip in skips[-2::-1]:
        x = ops.join([ops.resize(x, scale_factor=2.0, mode="bilinear"), skip], 1)
        x = ops.unit(ops.unit(x, int(skip.shape[1])), int(skip.shape[1]))
    return ops.conv(x, 2)


def detector(ops, x):
    def unit(x, outputs, taps=3, stride=1):
        return ops.unit(x, outputs, taps, stride, act="silu")

    def cross_stage(x, outputs, depth=1):
        y, half = unit(x, outputs, 1), outputs // 2
        parts = [y[:, :half], y[:, half:]]
        for _ in range(depth):
            parts.append(parts[-1] + unit(unit(parts[-1], half), half))
        return unit(ops.join(parts, 1), outputs, 1)

    x = cross_stage(unit(unit(x, 16, 3, 2), 32, 3, 2), 32)
    fine = cross_stage(unit(x, 64, 3, 2), 64, 2)
    middle = cross_stage(unit(fine, 128, 3, 2), 128, 2)
    pyramid = [unit(cross_stage(unit(middle, 256, 3, 2), 256), 128, 1)]
    for _ in range(3):
        pyramid.append(ops.max_pool(pyramid[-1], 5, stride=1, padding=2))
    levels = [unit(ops.join(pyramid, 1), 256, 1)]
    for skip in (middle, fine):
        joined = ops.join([ops.resize(levels[0], scale_factor=2.0), skip], 1)
        levels.insert(0, cross_stage(joined, int(skip.shape[1])))
    heads = [ops.conv(unit(level, 64), 85).reshape(x.shape[0], 85, -1) for level in levels]
    return ops.act(ops.join(heads, 2), "sigmoid")


def vit_small(ops, x):
    batch, width = x.shape[0], 384
    x = ops.conv(x, width, 16).reshape(batch, width, -1).mT
    x = x + ops.parameter(196, width, spread=0.1)
    for _ in range(12):
        heads = ops.dense(ops.norm(x), 3 * width).reshape(batch, -1, 3, 6, 64)
        y = ops.attention(*(heads[:, :, n].swapaxes(1, 2) for n in range(3)))
        x = ops.dense(y.swapaxes(1, 2).reshape(batch, -1, width), width) + x
        x = ops.dense(ops.act(ops.dense(ops.norm(x), 4 * width), "gelu"), width) + x
    return ops.dense(ops.norm(x)[:, 0], 1000)


# Each with the side of its images.
NETWORKS = {resnet50: 224, mobilenet_v2: 224, efficientnet_b0: 224, unet: 256, detector: 416}
NETWORKS[vit_small] = 224
