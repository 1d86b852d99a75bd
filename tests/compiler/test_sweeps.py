"""Backward sweeps that differ by a factor for each sample are run once, and no others are."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._compiler import passes
from tests.helpers import compiling, oracles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


# What stands between two convolutions and the head. The batch, the channels and the sides are all 4, to mix up axes.
SHARING = {
    "residual": lambda: Applied(lambda x, c: (x + c(x).relu()) / 2**0.5, conv(groups=2)),
    "resampled": lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), conv(), nn.MaxPool2d(2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(conv()).eval(),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 4, 2, 1), nn.ReLU(), nn.AvgPool2d(2)),
    "used twice": lambda: Applied(lambda x, c: c(c(x).relu()), conv()),
}
COUPLING = {
    "batch norm": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "batch deviation": lambda: Applied(lambda x: x + x.std(0)),
    "swapped axes": lambda: Applied(lambda x: x.transpose(0, 1)),
    "shifted batch": lambda: Applied(lambda x: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))),
    "folded batch": lambda: Applied(lambda x, c: c(x.reshape(2, 4, 8, 4)).reshape(x.shape), conv()),
    "broadcast": lambda: Applied(lambda x: x * x.mean((1, 2, 3))),
    "smooth": nn.Tanh,
}


def penalised(D, x):
    scores = D(x := x.detach().requires_grad_())
    (slope,) = torch.autograd.grad(scores.mean(), x, create_graph=True)
    return F.softplus(scores).mean() + slope.square().sum()


def critic(middle):
    layers = conv(), nn.LeakyReLU(0.2), middle(), conv(), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(64, 1)
    return nn.Sequential(*layers).double()


def convolutions_in(module):
    return sum("convolution" in str(node.target) for node in module.graph.nodes)


@pytest.fixture
def counts(monkeypatch):
    """The convolutions in each traced graph, before and after."""
    seen = []

    def counting(trace):
        before = convolutions_in(trace.module)
        trace = passes.share_sweeps(trace)
        seen.append((before, convolutions_in(trace.module)))
        return trace

    monkeypatch.setattr(passes, "PASSES", [counting if own is passes.share_sweeps else own for own in passes.PASSES])
    return seen


@pytest.mark.parametrize("name", SHARING | COUPLING)
def test_a_penalty_has_the_plain_gradient(name, counts):
    torch.manual_seed(0)
    D = critic((SHARING | COUPLING)[name])
    compiled = curvgan.compile(partial(penalised, D), generate=False, strict=True)
    for x in torch.randn(2, 4, 4, 4, 4).double():
        ours, plain = (oracles.grad(loss(x), [*D.parameters()]) for loss in (compiled, partial(penalised, D)))
        torch.testing.assert_close(ours, plain, rtol=1e-10, atol=1e-13)
    ((before, after),) = counts
    if name in ("residual", "resampled", "spectral norm"):
        assert (before, after) == (3 * 6 - 1, 3 * 4)  # the plain loss needs no gradient in the image
    assert after < before or name in COUPLING


def test_a_backward_pass_skips_the_gradient_of_an_image_that_nobody_holds(counts):
    compiled = curvgan.compile(partial(penalised, critic(SHARING["residual"])), generate=False, strict=True)
    for x in torch.randn(2, 4, 4, 4, 4).double():
        compiled(x).backward()
    assert counts == [(3 * 6 - 1, 3 * 4)]


@pytest.mark.parametrize("is_own_row", [True, False])
def test_a_logit_that_each_sample_picks_by_its_class_shares_the_sweep(is_own_row, counts):
    body, classes = critic(SHARING["residual"]), torch.tensor([2, 0, 2, 1])
    body[-1] = nn.Linear(64, 3).double()
    rows = torch.arange(4) if is_own_row else torch.tensor([1, 1, 0, 3])
    loss = partial(penalised, lambda x: body(x)[rows, classes])
    compiled = curvgan.compile(loss, generate=False, strict=True)
    for x in torch.randn(2, 4, 4, 4, 4).double():
        ours, plain = (oracles.grad(own(x), [*body.parameters()]) for own in (compiled, loss))
        torch.testing.assert_close(ours, plain, rtol=1e-10, atol=1e-13)
    ((before, after),) = counts
    assert after == (3 * 4 if is_own_row else before)


def test_the_zeros_that_pooling_sends_back_from_a_penalty_cost_no_convolution(counts, monkeypatch):
    D = critic(lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2)))

    def penalty(x):
        return torch.autograd.grad(D(x := x.detach().requires_grad_()).sum(), x, create_graph=True)[0].square().sum()

    compiling.without_the_cache(monkeypatch)
    for _ in range(2):
        compiled = curvgan.compile(penalty, generate=False, strict=True)
        for x in torch.randn(2, 4, 4, 4, 4).double():
            torch.testing.assert_close(*(oracles.grad(own(x), [*D.parameters()]) for own in (compiled, penalty)))
        monkeypatch.setattr(passes, "PASSES", [own for own in passes.PASSES if own is not passes.drop_zeros])
    assert counts[0][0] == 2 * 4 < counts[1][0]


def test_two_players_share_the_sweep_through_the_critic(counts):
    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        G, D, z = conv().double(), critic(SHARING["residual"]), torch.randn(4, 4, 4, 4).double()
        game = curvgan.Game({"G": G, "D": D}, lambda G=G, D=D, z=z: curvgan.losses.non_saturating(D(z), D(G(z))))
        optimizer = curvgan.optim.SGA(game, torch.optim.SGD(game.parameters(), 0.1), lam=0.5)
        optimizer.compile(generate=False, strict=True) if compiled else None
        optimizer.step(), optimizer.step()
        ends.append(oracles.weights(game))
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-13)
    assert counts[-1][1] < counts[-1][0]
