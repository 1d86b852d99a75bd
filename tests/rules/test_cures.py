"""Cures that the collection of awkward games cannot show: values, float32 limits, and the added line."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import curvgan
from tests.helpers import awkward, games, oracles
from tests.helpers.cured import CURED
from tests.helpers.oracles import error, flat

BACKENDS = (*oracles.EXACT, "finite-difference")


@pytest.mark.parametrize("name", CURED)
def test_a_cured_operator_keeps_its_value_and_has_three_derivatives(name):
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    cured = curvgan.fast_double_backward()(CURED[name])
    torch.testing.assert_close(cured(x), CURED[name](x))
    assert gradcheck(cured, x)
    assert gradgradcheck(lambda x: oracles.grad(cured(x).sin().sum(), [x], create_graph=True), x, fast_mode=True)


@pytest.mark.parametrize(
    "name", ["LayerNorm under a gradient penalty", "fused attention", "LSTM", "norm of a dead channel", "checkpointing"]
)
def test_cures_hold_after_the_added_line(name):
    game = awkward.build(name)
    with curvgan.fast_double_backward():
        loss = game.loss()["G"]
    gradient = oracles.grad(loss, game.parameters("D"), create_graph=True)
    vector = torch.randn_like(gradient) / 30
    assert (
        error(oracles.grad(gradient @ vector, game.parameters("G")), awkward.reference(name, "G", "D", vector)) < 1e-6
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "wrong_by",
    [
        lambda logit: nn.BCELoss()(nn.Sigmoid()(logit).view(-1, 1).squeeze(1), torch.zeros(1)),
        lambda logit: nn.BCELoss()(torch.stack([logit.clone().sigmoid_()]), torch.zeros(1)),
        lambda logit: -torch.log(1 - torch.sigmoid(logit)),
    ],
)
def test_a_saturated_sigmoid_keeps_its_derivative(wrong_by, backend):
    x, y = nn.Parameter(torch.tensor(5.0)), nn.Parameter(torch.tensor(8.0))
    (result,) = curvgan.mixed_hvp(lambda: wrong_by(x * y), x, y, torch.ones(1), backend=backend)
    assert result.item() == pytest.approx(1, rel=1e-3)


def test_a_saturated_probability_of_unknown_origin_warns():
    game = games.scalar_game(lambda x, y: F.binary_cross_entropy((100 * x * y).tanh(), torch.zeros_like(x)))
    with pytest.warns(curvgan.CurvganWarning, match="BCEWithLogitsLoss"):
        game.linearize()


@pytest.mark.parametrize("backend", oracles.EXACT)
def test_a_squared_norm_keeps_its_curvature_at_zero(backend):
    game = games.scalar_game(lambda x, y: torch.stack([x, y]).norm() ** 2 + x * y, 0.0, 0.0, backend=backend)
    torch.testing.assert_close(game.linearize().jacobian().to_dense(), torch.tensor([[2, 1], [-1, -2]]).double())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 1.0), (torch.float16, 1e-7), (torch.float16, 1e6)])
def test_autocast_with_any_length_of_vector(dtype, length, backend):
    G, D, z = nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 1)), torch.randn(16, 4)
    v = torch.randn(9) * length

    def loss():
        return F.softplus(D(G(z)).float()).mean()

    expected = flat(curvgan.mixed_hvp(loss, G, D, v))
    with torch.autocast("cpu", dtype):
        loss()  # fills the cast cache
        assert error(flat(curvgan.mixed_hvp(loss, G, D, v, backend=backend)), expected) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d])
def test_one_channels_last_sample_gives_what_a_row_major_one_gives(norm, backend):
    G, D = (nn.Sequential(nn.Conv2d(2, 2, 2), norm(2), nn.Conv2d(2, 2, 2)).double() for _ in "GD")
    z = torch.randn(1, 2, 7, 7).double()
    expected = flat(curvgan.mixed_hvp(lambda: D(G(z)).sin().sum(), G, D, backend="autograd"))
    G.to(memory_format=torch.channels_last), D.to(memory_format=torch.channels_last)
    assert error(flat(curvgan.mixed_hvp(lambda: D(G(z)).sin().sum(), G, D, backend=backend)), expected) < 1e-6


@pytest.mark.parametrize("backend", ["autograd", "fast"])
def test_a_forward_mode_slope_through_a_norm_equals_the_reverse_one(backend):
    """The stock gradient of a jvp is wrong here, so it cannot serve as the oracle."""
    with awkward.default_dtype(torch.float64):
        G, D, _, z = awkward.images(nn.InstanceNorm2d(4), nn.LayerNorm(4))

    def forward():
        return torch.func.jvp(lambda x: D(x).sum(), (x := G(z),), (x.cos(),))[1].square()

    def reverse():
        return (torch.autograd.grad(D(x := G(z)).sum(), x, create_graph=True)[0] * x.cos()).sum().square()

    assert error(flat(curvgan.mixed_hvp(forward, G, D, backend=backend)), flat(curvgan.mixed_hvp(reverse, G, D))) < 1e-9


def test_global_switches_are_left_as_found():
    def switches():
        backends = torch.backends
        return backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()

    before = switches()
    for name in ("LSTM", "fused attention"):
        awkward.build(name).linearize()
    assert switches() == before == (True, True, True)


def test_losses_match_their_closed_forms():
    real, fake = torch.tensor([2.0]), torch.tensor([-0.5])
    minimax = -(real.sigmoid().log() + (1 - fake.sigmoid()).log()).item()
    losses = curvgan.losses
    assert losses.minimax(real, fake).item() == pytest.approx(minimax)
    assert losses.non_saturating(real, fake) == pytest.approx({"G": -fake.sigmoid().log().item(), "D": minimax})
    assert losses.wasserstein(real, fake) == -2.5
    assert losses.hinge(real, fake) == {"G": 0.5, "D": 0.5}
    assert losses.least_squares(real, fake) == {"G": 1.125, "D": 0.625}
    linear, x = (lambda x: x @ torch.tensor([3.0, 4.0])), torch.randn(5, 2)
    assert (losses.r1_penalty(linear, x), losses.wgan_gp_penalty(linear, x, -x)) == (12.5, 16)
    assert not x.requires_grad
