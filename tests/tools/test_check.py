import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import _rules
from tests.helpers import awkward, games, oracles
from tests.helpers.awkward import Apply, Cube


class SlightlyWrong(Cube):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (2.8 * x**2 + 0.2 * x.detach() ** 2)


class NumpyTimes(torch.autograd.Function):
    """Twice differentiable, though no recording can follow it."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        return tuple(NumpyTimes.apply(grad, other) for other in reversed(ctx.saved_tensors))


class ChangesWhatItUsed(nn.Module):
    """The first call's backward pass reads the second call's gain."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(1))

    def forward(self, x):
        self.gain.data = self.gain.data + 1
        return x * self.gain


def usual(*middle, fake=lambda x: x, **options):
    """In float32, with captured data, noise and dropout."""
    G, D, real, _ = awkward.images(nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Dropout(0.3), *middle)
    own = torch.Generator().manual_seed(1)

    def loss():
        z = torch.randn(4, 3, 1, 1) + torch.randn(4, 3, 1, 1, generator=own)
        return curvgan.losses.non_saturating(D(real), D(fake(G(z))))

    return curvgan.Game({"G": G, "D": D}, loss, **options)


@pytest.mark.parametrize("middle", [nn.Identity(), Apply(Cube.apply), Apply(lambda x: NumpyTimes.apply(x, x))])
def test_a_sound_game_passes_and_is_left_alone(middle):
    game = usual(middle)
    before = oracles.snapshot(*games.modules(game))
    report = curvgan.check(game)
    assert report.ok, report.problems
    assert oracles.same(oracles.snapshot(*games.modules(game)), before)
    assert all(p.dtype == torch.float32 for p in game.parameters())
    assert all(b.connected and b.finite and b.reproducible and len(b.backends) == 4 for b in report.blocks)


def test_a_refusal_is_reported_and_fails_nothing():
    report = curvgan.check(awkward.build("BatchNorm under a gradient penalty", "autograd"))
    assert report.ok
    assert "autograd refused" in report.notes[0]


@pytest.mark.parametrize("other", [Cube.apply, lambda x: NumpyTimes.apply(x, x.tanh())])
def test_a_wrong_second_derivative_is_traced_to_its_layer(other):
    report = curvgan.check(usual(nn.Tanh(), Apply(other), Apply(SlightlyWrong.apply)))
    (problem,) = report.problems
    assert "SlightlyWrong in layer D.0.6 (Apply) has a backward whose own derivative is wrong" in problem
    assert not report.to_dict()["ok"]


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("'D' depends on no other player", lambda: usual(Apply(lambda x: x), fake=torch.Tensor.detach)),
        ("once_differentiable", lambda: usual(Apply(awkward.OnceCube.apply))),
        ("different results", lambda: usual(Apply(lambda x: x * np.random.default_rng().uniform(1, 9)))),
        ("log in layer D.0.4", lambda: usual(Apply(torch.log))),
        ("in layer D.0.4", lambda: usual(Apply(lambda x: (x * 0).pow(1.5)))),
        ("hooks that change gradients", lambda: usual(Apply(reversed_gradient))),
        ("changed through .data", lambda: usual(ChangesWhatItUsed())),
    ],
)
def test_an_unsound_game_fails_with_its_cause(message, make):
    report = curvgan.check(make())
    assert not report.ok
    assert message in " ".join(report.problems)


def reversed_gradient(x):
    x = F.softplus(x)
    x.register_hook(torch.neg)
    return x


def test_three_players_and_zero_blocks_pass():
    assert curvgan.check(*(lambda game, batch: (game, *batch))(*games.three_players()))
    assert curvgan.check(games.scalar_game(lambda x, y: x * y))


def test_the_report_prints():
    pytest.importorskip("rich")
    text = str(curvgan.check(usual(fake=torch.Tensor.detach)))
    assert text.endswith("The game fails.")
    assert max(map(len, text.splitlines())) <= 80


def with_rule(monkeypatch, function, rule):
    """A fault of our own, planted in every backend."""
    for table in (_rules.STOCK, _rules.FAST, _rules.REPLAYED):
        monkeypatch.setitem(table, function, rule)


@pytest.mark.parametrize(
    ("message", "rule"),
    [
        ("The losses of", lambda x: torch.sin(x) + 0.05),
        ("The gradients of", lambda x: torch.sin(x) + 0.05 * (x - x.detach())),
        ("The products of", lambda x: torch.sin(x) + (x - x.detach()) ** 2),
    ],
)
def test_the_judge_runs_none_of_our_rules(message, rule, monkeypatch):
    with_rule(monkeypatch, torch.sin, rule)
    (problem,) = curvgan.check(usual(Apply(torch.sin))).problems
    assert message in problem


def test_a_gradient_that_is_not_the_slope_of_the_loss_fails():
    class Steeper(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 1.1 * grad)

    G, D, _, z = awkward.images()
    game = curvgan.Game({"G": G, "D": D}, lambda: Steeper.apply(D(G(z)).sin().mean()), maximize="G")
    (problem,) = curvgan.check(game).problems
    assert problem.startswith("Steeper has a backward that is not the derivative")


@pytest.mark.parametrize("cut", [lambda fake: fake.data, torch.Tensor.detach, lambda fake: fake])
def test_a_term_that_is_cut_off_is_noted(cut):
    G, D, real, z = awkward.images(
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)), Apply(awkward.quantised)
    )

    def loss():
        fake = G(z)
        return D(fake).mean() - D(real).mean() + curvgan.losses.wgan_gp_penalty(D, real, cut(fake))

    report = curvgan.check(curvgan.Game({"G": G, "D": D}, loss, maximize="G"))
    assert report.ok, report.problems
    assert [note[:48] for note in report.notes] == ["A term of the loss is cut off from 'G', which th"] * (
        not cut(G(z)).requires_grad
    )


def test_a_named_backend_must_work_and_another_need_not(monkeypatch):
    game = awkward.build("BatchNorm under a gradient penalty")
    (problem,) = curvgan.check(game, backends=["fast", "autograd"]).problems
    assert problem.startswith("autograd cannot differentiate")
    monkeypatch.setitem(_rules.STOCK, torch.sin, torch.cos)
    report = curvgan.check(usual(Apply(torch.sin)))
    assert report.ok
    assert "Do not use autograd" in report.notes[0]
    assert not curvgan.check(usual(Apply(torch.sin), backend="autograd")).ok


def test_a_saturated_game_passes_with_a_note():
    x, y = (nn.Parameter(torch.tensor(value)) for value in (5.0, 8.0))
    report = curvgan.check(curvgan.Game({"x": x, "y": y}, lambda: -(1 - (x * y).sigmoid()).log(), maximize="y"))
    assert report.ok, report.problems
    assert "saturated sigmoid" in report.notes[0]
