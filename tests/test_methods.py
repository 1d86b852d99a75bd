"""Each method against its paper's formula in dense matrices, and against published values."""

from functools import partial

import pytest
import torch
from torch import nn

import curvgan
from curvgan import linalg, optim
from tests import games, oracles
from tests.oracles import error

TIGHT = {"rtol": 1e-12, "max_iter": 2000}


def sgd(game, rate):
    return torch.optim.SGD(game.parameters(), rate)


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


class Dense:
    """A game's derivatives at its present weights, by stock autograd."""

    def __init__(self, game, batch):
        self.game, self.batch, self.spans = game, batch, list(oracles.slices(game).values())
        self.xi, self.J = oracles.field(game, *batch), oracles.dense_jacobian(game, *batch)
        self.mixed, self.eye = self.J.clone(), torch.eye(len(self.J)).double()
        for span in self.spans:
            self.mixed[span, span] = 0
        losses = oracles.player_losses(game, *batch)
        self.whole = [oracles.grad(losses[player], game.parameters()) for player in game.players]
        self.chi = torch.cat([self.mixed[:, span].T @ own for span, own in zip(self.spans, self.whole, strict=True)])

    def at(self, move):
        oracles.shift(self.game.parameters(), move)
        moved = Dense(self.game, self.batch)
        oracles.shift(self.game.parameters(), -move)
        return moved

    def only(self, number, part):
        return self.eye[:, self.spans[number]] @ part


def sos(d, eta):
    xi_0, product = d.xi - eta * d.mixed @ d.xi, -eta * d.chi @ (d.xi - eta * d.mixed @ d.xi)
    p = min(
        1 if product >= 0 else min(1, -0.5 * xi_0.norm() ** 2 / product), d.xi.norm() ** 2 if d.xi.norm() < 0.1 else 1
    )
    return xi_0 - p * eta * d.chi


def stackelberg(d):
    x, y = d.spans
    return d.xi - d.only(0, d.J[y, x].T @ torch.linalg.solve(d.J[y, y] + 0.5 * d.eye[y, y], d.whole[0][y]))


def runge_kutta(d, h):
    k1 = d.xi
    k2 = d.at(-h / 2 * k1).xi
    k3 = d.at(-h / 2 * k2).xi
    regulariser = 2 * 0.07 * (d.mixed[d.spans[0]].T @ d.xi[d.spans[0]])
    return (k1 + 2 * k2 + 2 * k3 + d.at(-h * k3).xi) / 6 + regulariser


def newton(d, complete):
    (x, y), J = d.spans, d.J + 0.5 * d.eye
    schur = J[x, x] - J[x, y] @ torch.linalg.solve(J[y, y], J[y, x])
    leader = 0.1 * d.only(0, torch.linalg.solve(schur, d.xi[x]) if complete else d.xi[x])
    moved = d.at(-leader)
    return (leader + d.only(1, torch.linalg.solve(moved.J[y, y] + 0.5 * d.eye[y, y], moved.xi[y]))) / 0.1


def strengths(game):
    return dict(zip(game.players, (0.0, 0.3, 2.0), strict=False))


def by_player(d):
    return torch.cat([torch.full_like(d.xi[span], s) for span, s in zip(d.spans, (0.0, 0.3, 2.0), strict=False)])


TWO = games.zero_sum, games.general_sum
# How to build it at rate 0.1, its direction, and the games that it is for.
FORMULAS = {
    "sos": (lambda g: optim.SOS(g, sgd(g, 0.1), eta=5.0), partial(sos, eta=5.0), games.MINIATURES),
    "the authors' lola": (lambda g: optim.LOLA(g, sgd(g, 0.1), look_ahead=False), lambda d: d.xi - 0.1 * d.chi, games.MINIATURES),
    "stackelberg": (lambda g: optim.Stackelberg(g, sgd(g, 0.1), damping=0.5, **TIGHT), stackelberg, TWO),
    "ode-gan": (lambda g: optim.ODEGAN(g, sgd(g, 0.1)), partial(runge_kutta, h=0.1), games.MINIATURES),
    "gdn": (lambda g: optim.GDN(g, lr=0.1, damping=0.5, **TIGHT), partial(newton, complete=False), TWO[:1]),
    "complete newton": (lambda g: optim.CompleteNewton(g, lr=0.1, damping=0.5, **TIGHT), partial(newton, complete=True), TWO[:1]),
    "cgo": (lambda g: optim.CGD(g, lr=0.1, alpha=0.3, **TIGHT), lambda d: torch.linalg.solve(d.eye + 0.3 * d.mixed, d.xi), games.MINIATURES),
    "cgd by minres": (lambda g: optim.CGD(g, lr=0.1, solver=linalg.minres, **TIGHT), lambda d: torch.linalg.solve(d.eye + 0.1 * d.mixed, d.xi), TWO[:1]),
    "cgd by gmres": (lambda g: optim.CGD(g, lr=0.1, solver="gmres", **TIGHT), lambda d: torch.linalg.solve(d.eye + 0.1 * d.mixed, d.xi), TWO),
    "a gamma each": (lambda g: optim.Consensus(g, sgd(g, 0.1), gamma=strengths(g)), lambda d: d.xi + by_player(d) * (d.J.T @ d.xi), games.MINIATURES),
    "a lam each": (lambda g: optim.SGA(g, sgd(g, 0.1), lam=strengths(g), align=False), lambda d: d.xi + by_player(d) * ((d.J.T - d.J) @ d.xi) / 2, games.MINIATURES),
    "an eta each": (lambda g: optim.LCGD(g, sgd(g, 0.1), eta=strengths(g)), lambda d: d.xi - d.mixed @ (by_player(d) * d.xi), games.MINIATURES),
}  # fmt: skip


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
