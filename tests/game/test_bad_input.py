import pytest
import torch
from torch import nn

import curvgan
from curvgan import CurvganError, Game
from tests.helpers import games, oracles


def pair():
    G, D = nn.Linear(2, 2), nn.Linear(2, 1)
    return G, D, lambda: D(G(torch.ones(3, 2))).square().mean()


def linearized(G, D, loss, **options):
    return Game({"G": G, "D": D}, loss, **options).linearize()


SLIPS = [
    ("size 3", lambda G, D, f: curvgan.mixed_hvp(f, G, D, torch.ones(4))),
    ("dtype torch.float64", lambda G, D, f: curvgan.mixed_hvp(f, G, D, torch.ones(3).double())),
    ("device meta", lambda G, D, f: curvgan.mixed_hvp(f, G, D, torch.ones(3, device="meta"))),
    ("not a tensor", lambda G, D, f: curvgan.mixed_hvp(f, G, D, torch.ones(3).numpy())),
    ("has 1 tensors", lambda G, D, f: curvgan.mixed_hvp(f, G, D, [torch.ones(1, 2)])),
    (r"shape \(2, 1\)", lambda G, D, f: curvgan.mixed_hvp(f, G, D, [torch.ones(2, 1), torch.ones(1)])),
    ("vector holds NaN", lambda G, D, f: curvgan.mixed_hvp(f, G, D, torch.full((3,), torch.nan))),
    ("Unknown backend 'quick'.*'fast'", lambda G, D, f: curvgan.mixed_hvp(f, G, D, backend="quick")),
    ("not a scalar", lambda G, D, f: curvgan.mixed_hvp(lambda: f().repeat(2), G, D)),
    ("without .item", lambda G, D, f: curvgan.mixed_hvp(lambda: f().item(), G, D)),
    ("not a function", lambda G, D, f: curvgan.mixed_hvp(f(), G, D)),
    ("returned a dict", lambda G, D, f: curvgan.mixed_hvp(lambda: {"G": f(), "D": f()}, G, D)),
    ("not finite", lambda G, D, f: curvgan.mixed_hvp(lambda: f() / 0, G, D)),
    ("share a parameter", lambda G, D, f: curvgan.mixed_hvp(f, [G, D], D)),
    ("no trainable parameter", lambda G, D, f: curvgan.mixed_hvp(f, G.requires_grad_(False), D)),
    ("one dtype", lambda G, D, f: curvgan.mixed_hvp(f, G.double(), D)),
    ("one device", lambda G, D, f: curvgan.mixed_hvp(f, G, D.to("meta"))),
    ("lazy module", lambda G, D, f: curvgan.mixed_hvp(f, nn.LazyLinear(2), D)),
    ("is a set", lambda G, D, f: curvgan.mixed_hvp(f, set(G.parameters()), D)),
    ("not a parameter", lambda G, D, f: curvgan.mixed_hvp(f, G.weight * 2, D)),
    ("two players or more", lambda G, D, f: Game({"G": G}, f)),
    ("Unknown player 'g'", lambda G, D, f: linearized(G, D, f, maximize="g")),
    ("does not say who maximises", lambda G, D, f: linearized(G, D, f)),
    ("Remove maximize", lambda G, D, f: linearized(G, D, lambda: {"G": f(), "D": f()}, maximize="G")),
    ("one loss for each player", lambda G, D, f: linearized(G, D, lambda: {"G": f()})),
    ("but there are 3", lambda G, D, f: Game({"G": G, "D": D, "E": nn.Linear(1, 1)}, f, maximize="G")),
    ("Unknown player 'E'", lambda G, D, f: linearized(G, D, f, maximize="G").block("G", "E")),
    ("of size 3", lambda G, D, f: linearized(G, D, f, maximize="G").block("G", "D") @ torch.ones(6)),
    ("positive number", lambda G, D, f: curvgan.FiniteDifference(step=0)),
    ("no image size 48", lambda G, D, f: curvgan.models.dcgan(size=48)),
    ("2048 images", lambda G, D, f: curvgan.data.fashion_mnist(3000)),
]


@pytest.mark.parametrize(("message", "slip"), SLIPS, ids=[message for message, _ in SLIPS])
def test_the_error_names_the_cause(message, slip):
    with pytest.raises(CurvganError, match=message):
        slip(*pair())


def test_a_closed_point_is_refused():
    with linearized(*pair(), maximize="G") as point:
        block = point.block("G", "D")
    for use in (point.field, point.jacobian, lambda: block @ torch.ones(3)):
        with pytest.raises(CurvganError, match="closed"):
            use()


def fused_adam(parameter):
    parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam([parameter], fused=True).step()


@pytest.mark.parametrize("backend", [*oracles.EXACT, "finite-difference"])
@pytest.mark.parametrize("change", [lambda p: p.detach().add_(1), lambda p: p.data.clamp_(-0.01, 0.01), fused_adam])
def test_a_stale_point_is_refused(change, backend):
    G, D, loss = pair()
    with linearized(G, D, loss, maximize="G", backend=backend) as point:
        block = point.block("G", "D")
        change(D.weight)
        with pytest.raises(CurvganError, match="weights have changed"):
            block @ torch.ones(3)


def test_a_batch_changed_in_place_is_refused():
    game, batch = games.zero_sum()
    with game.linearize(*batch) as point:
        batch[1].normal_()
        with pytest.raises(CurvganError, match="changed in place"):
            point.field()


def test_a_huge_dense_matrix_is_refused_at_once():
    G, D = nn.Linear(200, 200), nn.Linear(200, 200)
    point = linearized(G, D, lambda: D(G(torch.ones(200))).sum(), maximize="G")
    with pytest.raises(CurvganError, match="too large"):
        point.jacobian().to_dense()
