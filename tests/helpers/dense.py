"""The methods' directions in dense matrices, by stock autograd."""

from functools import partial

import torch

from curvgan import linalg, optim
from tests.helpers import games, oracles

TIGHT = {"rtol": 1e-12, "max_iter": 2000}


def sgd(game, rate):
    return torch.optim.SGD(game.parameters(), rate)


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
