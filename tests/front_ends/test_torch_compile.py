"""The `torch.compile` back end."""

import copy

import pytest
from support.torch_models import Net, assert_same, chain, conv, nn, torch

from primdispatch.torch import backend, layer

pytestmark = pytest.mark.torch

X = torch.randn(2, 4, 6, 7, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def packed(monkeypatch):
    """The plans for which weights were packed."""
    plans, plan = [], layer.Recipe.plan
    monkeypatch.setattr(layer.Recipe, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    return plans


def compiled(model):
    return torch.compile(model, backend=backend, options={"max_isa": "numpy"})


@torch.no_grad()
def test_by_name_with_fusion_and_other_sizes(packed):
    model = Net(
        lambda m, x: m.up(m.block(x) + x).view(len(x), -1),
        block=chain(nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4)),
        up=nn.ConvTranspose2d(4, 2, 2, stride=2),
    )
    fast = torch.compile(model, backend="primdispatch")
    for x in (X, torch.randn(3, 4, 5, 9)):
        assert_same(fast(x), model, x)
    assert [[op.op for op in plan.explain().attr.post_ops] for plan in packed[:2]] == [
        ["prelu", "add"],
        [],
    ]


@torch.no_grad()
def test_weights_are_packed_again_when_they_change_and_only_then(packed):
    model = chain(conv(), nn.BatchNorm2d(4))
    (first, norm), fast = model.layers, compiled(model)
    changes = [
        lambda: None,
        lambda: first.weight.mul_(2),
        lambda: first.weight.data[1, 2, 0, 1].add_(0.01),
        lambda: first.weight.data.copy_(first.weight.flip(-1)),
        lambda: first.bias.detach().numpy().fill(3),
        lambda: norm.running_var.data.mul_(2),
        lambda: setattr(first, "weight", nn.Parameter(torch.randn(4, 4, 3, 3))),
        lambda: model.load_state_dict(chain(conv(), nn.BatchNorm2d(4)).state_dict()),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        for _ in range(2):
            assert_same(fast(X), model, X)
        assert len(packed) == count


@torch.inference_mode()
def test_modules_that_share_a_graph_keep_their_own_packed_weights(packed):
    models = [chain(conv()), chain(conv())]
    fast = [compiled(model) for model in models]
    for _ in range(2):
        for each, model in zip(fast, models, strict=True):
            assert_same(each(X), model, X)
    assert len(packed) == 2


@torch.no_grad()
def test_results_that_share_memory_still_do(packed):
    def function(m, x):
        y = m.conv(x.relu_())
        return y, y[:, 1:3], y.view(-1)

    model, x = Net(function, conv=conv()), X.clone()
    results = whole, part, flat = compiled(model)(x)
    assert_same(results, model, X)
    assert x.equal(X.relu())
    whole.zero_()
    assert not part.any()
    assert not flat.any()
    assert packed


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@torch.no_grad()
def test_no_write_is_lost_beside_a_large_weight(dtype):
    model = nn.Conv1d(3, 1, 1, bias=False).to(dtype).eval()
    weights, x = model.weight.data.view(-1), torch.tensor([[[0.0], [1], [2]]], dtype=dtype)
    weights[0], fast = torch.finfo(dtype).max, compiled(model)
    step = torch.finfo(dtype).eps
    for second, third in ((1, 0), (0, 1), (0, 1 + step), (0, torch.nan), (0, 1)):
        weights[1], weights[2] = second, third
        wanted = torch.full((1, 1, 1), second + 2 * third, dtype=dtype)
        torch.testing.assert_close(fast(x), wanted, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_a_nan_among_the_weights_is_no_change(packed):
    model = chain(conv())
    model.layers[0].weight[0, 0, 0, 0] = model.layers[0].bias[1] = torch.nan
    fast = compiled(model)
    for _ in range(2):
        torch.testing.assert_close(fast(X)[..., 1:, 1:], model(X)[..., 1:, 1:], equal_nan=True)
    assert len(packed) == 1


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
@torch.no_grad()
def test_pytorchs_modes_are_accepted(mode, packed):
    model = chain(conv())
    assert_same(torch.compile(model, backend="primdispatch", mode=mode)(X), model, X)
    assert packed


def test_an_unknown_mode_is_named():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="'fastest'"):
        torch.compile(chain(conv()), backend="primdispatch", mode="fastest")(X)


def test_training_gives_pytorchs_gradients(packed):
    ours = chain(conv(), nn.BatchNorm2d(4), nn.Tanh(), conv()).train()
    theirs = copy.deepcopy(ours).double()
    for model, x in ((compiled(ours), X), (theirs, X.double())):
        descent = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            descent.zero_grad()
            model(x).square().mean().backward()
            descent.step()
    torch.testing.assert_close(ours.state_dict(), theirs.float().state_dict())
    assert len(packed) == 4
