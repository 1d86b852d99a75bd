"""Each method against its paper's formula in dense matrices, and against published values."""

import pytest
import torch
from torch import nn

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.dense import FORMULAS, TIGHT, Dense, sgd
from tests.helpers.oracles import error


def run(optimizer, steps):
    for _ in range(steps):
        optimizer.step()
    return oracles.weights(optimizer.game)


def general(first, second, x=0.3, y=0.1):
    x, y = (nn.Parameter(torch.as_tensor(value, dtype=torch.float64)) for value in (x, y))
    return curvgan.Game({"x": x, "y": y}, lambda: {"x": first(x, y), "y": second(x, y)})


@pytest.mark.parametrize(
    ("make", "steps", "radius"),
    [
        (lambda g: optim.LEAD(g, lr=0.2, alpha=0.2), 1, 0.978906),
        (lambda g: optim.Lookahead(g, sgd(g, 0.2)), 5, 0.926371),
        (lambda g: optim.ODEGAN(g, sgd(g, 0.5), scheme="heun", lam=0), 1, (1 + 0.5**4 / 4) ** 0.5),
        (lambda g: optim.ODEGAN(g, sgd(g, 0.5), lam=0), 1, (1 - 0.5**6 / 72 + 0.5**8 / 576) ** 0.5),
        (lambda g: optim.CGD(g, lr=0.2, alpha=0.7), 1, (1 + (0.04 - 0.28) / 1.49) ** 0.5),
        (lambda g: optim.CGD(g, lr=0.2, alpha=0), 1, 1.04**0.5),
    ],
)
def test_the_rate_of_convergence_on_the_bilinear_game(make, steps, radius):
    optimizer = make(games.scalar_game(lambda x, y: x * y))
    before = run(optimizer, 30).norm()
    assert (run(optimizer, steps).norm() / before).item() == pytest.approx(radius, abs=1e-6)


@pytest.mark.parametrize(("kind", "total"), [(optim.SOS, 1), (optim.LOLA, 4 / 3)])
def test_the_tandem_game(kind, total):
    game = general(lambda x, y: (x + y) ** 2 - 2 * x, lambda x, y: (x + y) ** 2 - 2 * y)
    assert run(kind(game, sgd(game, 0.1)), 100).sum().item() == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "end"),
    [
        (lambda g: optim.Simultaneous(g, sgd(g, 0.3)), [1 / 3, 1 / 3]),
        (lambda g: optim.Stackelberg(g, sgd(g, 0.3), leader="x"), [1 / 2, 1 / 4]),
        (lambda g: optim.Stackelberg(g, sgd(g, 0.3), leader="y"), [1 / 4, 1 / 2]),
        (lambda g: optim.FollowTheRidge(g, lr=0.3, damping=0), [1 / 2, 1 / 4]),
    ],
)
def test_the_duopoly(make, end):
    game = general(lambda x, y: -x * (1 - x - y), lambda x, y: -y * (1 - x - y))
    assert run(make(game), 100).tolist() == pytest.approx(end, abs=1e-6)


def prisoners_loss(own, other):
    p, q = own.sigmoid(), other.sigmoid()[[0, 1, 3, 2, 4]]
    outcomes = torch.stack([p * q, p * (1 - q), (1 - p) * q, (1 - p) * (1 - q)], 1)
    visits = torch.linalg.solve((torch.eye(4) - 0.96 * outcomes[1:]).T, outcomes[0])
    return visits @ own.new_tensor([1, 3, 0, 2])


@pytest.mark.parametrize(("kind", "cooperates"), [(optim.SOS, True), (optim.LOLA, True), (optim.Simultaneous, False)])
def test_the_iterated_prisoners_dilemma(kind, cooperates):
    game = general(prisoners_loss, lambda x, y: prisoners_loss(y, x), *torch.randn(2, 5))
    run(kind(game, sgd(game, 1.0)), 100)
    assert (0.04 * sum(game.loss().values()) / 2).item() == pytest.approx(1.06 if cooperates else 1.99, abs=0.1)


def quadratic():
    x, y = (nn.Parameter(torch.randn(size, dtype=torch.float64)) for size in (3, 4))
    P, B, Q = torch.tensor([-1.0, 2, 0.1]).double(), torch.randn(3, 4).double(), torch.tensor([1, 0.05, 3, 9]).double()
    return curvgan.Game({"x": x, "y": y}, lambda: x @ (P * x) / 2 + x @ B @ y - y @ (Q * y) / 2, maximize="y")


def test_complete_newton_solves_a_quadratic_game_in_two_steps():
    assert run(optim.CompleteNewton(quadratic(), **TIGHT), 2).norm() < 1e-9


@pytest.mark.parametrize(("name", "build"), [(name, b) for name, (*_, builds) in FORMULAS.items() for b in builds])
def test_one_step_equals_the_dense_formula(name, build):
    (game, batch), (make, direction, _) = build(), FORMULAS[name]
    start, expected = oracles.weights(game), -0.1 * direction(Dense(game, batch))
    assert make(game).step(*batch).converged
    assert error(oracles.weights(game) - start, expected) < 1e-8


def test_leads_second_step_equals_the_dense_formula():
    game, batch = games.three_players()
    optimizer, start = optim.LEAD(game, lr=0.1, alpha=0.3, momentum=0.5), oracles.weights(game)
    optimizer.step(*batch)
    d, middle = Dense(game, batch), oracles.weights(game)
    optimizer.step(*batch)
    assert error(oracles.weights(game) - middle, (0.5 * d.eye - 0.3 * d.mixed) @ (middle - start) - 0.1 * d.xi) < 1e-10


def test_optimistic_adam_as_published():
    game = games.scalar_game(lambda x, y: x * y + x**2)
    z, m, v, last = oracles.weights(game), 0, 0, 0
    for t in range(1, 6):
        xi = torch.stack([z[1] + 2 * z[0], -z[0]])
        m, v = 0.5 * m + 0.5 * xi, 0.9 * v + 0.1 * xi**2
        update = m / (1 - 0.5**t) / ((v / (1 - 0.9**t)).sqrt() + 1e-8)
        z, last = z - 0.2 * update + 0.1 * last, update
    base = torch.optim.Adam(game.parameters(), 0.1, (0.5, 0.9))
    assert error(run(optim.Optimistic(game, base, extrapolate="updates"), 5), z) < 1e-12


def test_lookahead_wraps_any_method_and_resumes_within_a_cycle():
    def make():
        game = games.scalar_game(lambda x, y: x * y + x**2)
        return optim.Lookahead(game, optim.ACGD(game, lr=0.1), k=3, alpha=0.25)

    first, second, plain = make(), make(), make().base
    middle = run(first, 2)
    second.load_state_dict(first.state_dict())
    oracles.shift(second.game.parameters(), middle - 1)
    expected = 1 + 0.25 * (run(plain, 3) - 1)
    assert max(error(run(optimizer, 1), expected) for optimizer in (first, second)) < 1e-12
