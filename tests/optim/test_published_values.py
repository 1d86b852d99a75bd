import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim import SGD

import curvgan
from curvgan import analysis, optim
from tests.helpers import games, oracles

METHODS = {
    "simultaneous": lambda game, eta: optim.Simultaneous(game, SGD(game.parameters(), eta)),
    "lcgd": lambda game, eta: optim.LCGD(game, SGD(game.parameters(), eta)),
    "sga": lambda game, eta: optim.SGA(game, SGD(game.parameters(), eta), align=False),
    "consensus": lambda game, eta: optim.Consensus(game, SGD(game.parameters(), eta), gamma=1),
    "optimistic": lambda game, eta: optim.Optimistic(game, SGD(game.parameters(), eta)),
    "extragradient": lambda game, eta: optim.Extragradient(game, SGD(game.parameters(), eta)),
    "cgd": lambda game, eta: optim.CGD(game, lr=eta, rtol=1e-6),
}


@pytest.mark.parametrize(
    ("f", "radii"),
    [
        (lambda x, y: x * y, [1.0198, 0.9806, 0.8246, 0.8246, 0.9789, 0.9806, 0.9806]),
        (lambda x, y: 3 * x * y, [1.1662, 0.8773, 1.0, 1.0, 1.0574, 0.8773, 0.8575]),
        (lambda x, y: 6 * x * y, [1.5620, 1.2781, 6.3151, 6.3151, 2.3448, 1.2781, 0.6402]),
        (lambda x, y: 3 * (x**2 - y**2) + 0 * x * y, [0.2, 0.2, 0.2, 7.4, 2.0, 1.24, 0.2]),
        (lambda x, y: y**2 - x**2 + 0 * x * y, [1.4, 1.4, 1.4, 0.6, 1.5403, 1.56, 1.4]),
    ],
)
def test_spectral_radii(f, radii):
    def step_from(method, before, now):
        """The map is linear in the last two points. A first step at the older one fills the optimizer's memory."""
        game = games.scalar_game(f, *before)
        optimizer = METHODS[method](game, 0.2)
        optimizer.step()
        oracles.shift(game.parameters(), torch.tensor(now) - oracles.weights(game))
        optimizer.step()
        return [*now, *oracles.weights(game).tolist()]

    for method, radius in zip(METHODS, radii, strict=True):
        matrix = np.array([step_from(method, row[:2], row[2:]) for row in np.eye(4).tolist()])
        assert abs(np.linalg.eigvals(matrix)).max() == pytest.approx(radius, abs=1e-4), method


@pytest.mark.parametrize("weight", [0.0, 0.3, 2.0])
def test_the_dirac_gan(weight):
    theta, psi = (torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in range(2))

    def loss():
        value, real = F.logsigmoid(theta * psi), torch.zeros(1, dtype=torch.float64)
        return {"G": value, "D": weight * curvgan.losses.r1_penalty(lambda x: psi * x, real) - value}

    found = -analysis.eigenvalues(curvgan.Game({"G": theta, "D": psi}, loss).linearize().jacobian())
    expected = -weight / 2 + np.array([1, -1]) * np.emath.sqrt(weight**2 / 4 - 1 / 4)
    np.testing.assert_allclose(np.sort_complex(found.round(12)), np.sort_complex(expected), atol=1e-10)


def distance_after(game, optimizer, measure, steps=1000):
    for _ in range(steps):
        optimizer.step()
        if not 1e-4 < measure(game) < 1e4:
            break
    return measure(game)


def test_the_ridge_toys():
    methods = [lambda game, eta: optim.FollowTheRidge(game, lr=eta, damping=0), METHODS["simultaneous"], METHODS["cgd"]]

    def distances(f, x, y):
        starts = [games.scalar_game(f, x, y) for _ in methods]
        pairs = zip(starts, methods, strict=True)
        return [distance_after(game, make(game, 0.05), lambda g: oracles.weights(g).norm()) for game, make in pairs]

    ridge, *others = distances(lambda x, y: -3 * x**2 - y**2 + 4 * x * y, 5.0, 7.0)
    assert ridge < 1e-4 < 1e4 < min(others)
    ridge, *others = distances(lambda x, y: 3 * x**2 + y**2 + 4 * x * y, 6.0, 5.0)
    assert max(others) < 1e-4 < 1e4 < ridge


@pytest.mark.parametrize(
    ("method", "eta", "stable"),
    [
        *[("cgd", eta, True) for eta in (0.005, 0.1, 0.4)],
        *[(method, 0.005, True) for method in ("sga", "consensus")],
        *[(method, 0.025, False) for method in ("sga", "consensus")],
        ("optimistic", 0.025, True),
        ("optimistic", 0.1, False),
    ],
)
def test_the_covariance_game(method, eta, stable):
    U, (R, noise) = torch.randn(20, 20).double(), torch.rand(2, 20, 20).double() - 0.5
    W, V = (R @ R.T).requires_grad_(), (U + noise).requires_grad_()
    game = curvgan.Game({"W": W, "V": V}, lambda: (W * (V @ V.T - U @ U.T)).sum(), maximize="V")

    def residual(_):
        return float(((W + W.T).norm() / 2 + (V @ V.T - U @ U.T).norm()).detach())

    start = residual(game)
    optimizer = optim.CGD(game, lr=eta, rtol=1e-3) if method == "cgd" else METHODS[method](game, eta)
    end = distance_after(game, optimizer, residual, steps=200)
    assert end < start if stable else end > 1e4


@pytest.mark.filterwarnings("ignore")
def test_acgd_follows_the_cgds_package():
    peer = pytest.importorskip("CGDs")
    G, D, batch = games.mini_pair()
    twins = copy.deepcopy((G, D))

    def loss(G, D):
        return curvgan.losses.minimax(D(batch[0]), D(G(batch[1])))

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    ours, start = optim.ACGD(game, lr={"G": 0.01, "D": 0.02}, rtol=1e-12), oracles.weights(game)
    theirs = peer.ACGD(*(net.parameters() for net in twins), lr_max=0.01, lr_min=0.02, tol=1e-24, atol=1e-40)
    for _ in range(6):
        ours.step(G, D)
        theirs.zero_grad()
        theirs.step(loss(*twins))
        expected = oracles.flat(p.detach() for net in twins for p in net.parameters())
        assert oracles.error(oracles.weights(game) - start, expected - start) < 1e-6
