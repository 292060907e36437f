"""Seeded random programs, with shared values, views, writes, noise and state, beside eager."""

import random

import pytest
from support.torch_models import Net, assert_calls_alike, compiled, conv, in_pieces, nn, torch

pytestmark = pytest.mark.torch
F = nn.functional


def keep(m, a, b):
    earlier, m.kept = m.kept, a
    return b if earlier is None else earlier


def keep_sum(m, a, b):
    m.total += a.mean(0)
    return b + m.total


def clear_part(m, a, b):
    a[:, 1] = b[:, 2] * 0.5
    return a


def edit_weights(m, a, b):
    m.convs[0].weight.data *= 0.9
    return m.convs[0](a)


# Each takes two tensors of one shape, and gives another.
STEPS = [
    *(lambda m, a, b, i=i: m.convs[i](a) for i in (0, 1, 2, 0, 1, 2)),
    lambda m, a, b: m.norm(m.convs[1](a)).relu_(),
    lambda m, a, b: m.convs[2](a) + b,
    lambda m, a, b: a.add_(b.sin()),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a.mT,
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.contiguous().view(len(a), -1).roll(1, 1).view(a.shape),
    lambda m, a, b: a.flatten(2).softmax(-1).reshape(a.shape),
    lambda m, a, b: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda m, a, b: F.group_norm(a, 2),
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: F.scaled_dot_product_attention(a.contiguous(), b.contiguous(), b.contiguous()),
    lambda m, a, b: a + torch.randn_like(a),
    keep,
    keep_sum,
    clear_part,
    edit_weights,
]


def random_model(seed):
    draw = random.Random(seed)
    program = [
        (draw.choice(STEPS), draw.randint(max(count - 2, 0), count), draw.randint(0, count))
        for count in range(10)
    ]

    def run(m, x):
        values = [x]
        for step, first, second in program:
            values.append(step(m, values[first], values[second]))
        return values[-3:]

    return Net(
        run,
        convs=nn.ModuleList([conv(), nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 3, padding=1)]),
        norm=nn.BatchNorm2d(4),
        kept=None,
        total=torch.zeros(4, 6, 6),
    )


@pytest.mark.parametrize("convert", [in_pieces, compiled])
@pytest.mark.parametrize("seed", range(8))
def test_it_follows_eager_pytorch(convert, seed):
    inputs = torch.randn(4, 1 + seed % 2, 4, 6, 6, generator=torch.Generator().manual_seed(seed))
    assert_calls_alike(convert, lambda: random_model(seed), [(x.clone(),) for x in inputs], 1e-4)
