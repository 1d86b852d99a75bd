"""A table of the optimizers, and ways to compare their steps and their state."""

import inspect

import pytest
import torch

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.oracles import error

RATE = 0.02


TIGHT = {"rtol": 1e-12, "max_iter": 500}


def over(kind, **settings):
    def make(game, base=torch.optim.SGD, rate=RATE):
        groups = [{"params": game.parameters(p), "lr": rate * (1 + i)} for i, p in enumerate(game.players)]
        return kind(game, base(groups), **settings)

    return make


def solving(kind, **settings):
    return lambda game, base=None, rate=RATE: kind(
        game, lr={player: rate * (1 + i) for i, player in enumerate(game.players)}, **settings
    )


def from_the_table(kind):
    declared = inspect.signature(kind).parameters
    settings = {key: value for key, value in (TIGHT | {"damping": 5.0, "k": 3}).items() if key in declared}
    return (over if "base" in declared else solving)(kind, **settings)


OPTIMIZERS = {name: from_the_table(method.kind) for name, method in optim.METHODS.items() if name != "follow-the-ridge"}


ZERO_SUM_ONLY = "gdn", "complete-newton"


every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def dense_step(name, game, batch):
    spans, J, xi = oracles.slices(game), oracles.dense_jacobian(game, *batch), oracles.field(game, *batch)
    E = torch.cat([torch.full_like(xi[span], RATE * (1 + i)) for i, span in enumerate(spans.values())])
    mixed, eye = J.clone(), torch.eye(len(J), dtype=J.dtype, device=J.device)
    for span in spans.values():
        mixed[span, span] = 0
    if name == "alternating":
        start = oracles.weights(game)
        for player, span in spans.items():
            oracles.shift(game.parameters(player), -(E * oracles.field(game, *batch))[span])
        return oracles.weights(game) - start
    if name == "extragradient":
        oracles.shift(game.parameters(), -E * xi)
        return -E * oracles.field(game, *batch)
    if name in ("cgd", "acgd"):
        E = E if name == "cgd" else E * 0.01**0.5 / ((0.01 * xi**2).sqrt() + 0.1)
        return torch.linalg.solve(eye + E[:, None] * mixed, -E * xi)
    if name == "ridge":
        (x, y), step = spans.values(), -E * xi
        if game.maximize is None:
            stake = oracles.grad(oracles.player_losses(game, *batch)[game.players[0]], game.parameters(game.players[1]))
            step[x] += E[x] * (J[y, x].T @ torch.linalg.solve(J[y, y] + 0.5 * eye[y, y], stake))
        step[y] -= torch.linalg.solve(J[y, y] + 0.5 * eye[y, y], J[y, x] @ step[x])
        return step
    h, adjustment, losses = J.T @ xi, (J.T - J) @ xi / 2, oracles.player_losses(game, *batch)
    shaping = [mixed[:, span].T @ (E * oracles.grad(losses[p], game.parameters())) for p, span in spans.items()]
    return -E * {
        "consensus": xi + 0.3 * h,
        "sga": xi + 0.7 * adjustment,
        "aligned sga": xi + 0.7 * torch.sign((xi @ h) * (adjustment @ h) / len(xi) + 0.1) * adjustment,
        "lcgd": xi - mixed @ (E * xi),
        "lola": xi - mixed @ (E * xi) - torch.cat(shaping),
    }.get(name, xi)


def assert_matches_formula(name, build, backend, device="cpu"):
    game, batch = build(backend, device=device)
    if name == "ridge" and len(game.players) > 2:
        with pytest.raises(curvgan.CurvganError, match="one leader"):
            OPTIMIZERS[name](game)
        return
    start, losses = oracles.weights(game), oracles.player_losses(game, *batch)
    info = OPTIMIZERS[name](game).step(*batch)
    step = oracles.weights(game) - start
    oracles.shift(game.parameters(), -step)
    assert error(step, dense_step(name, game, batch)) < (1e-6 if backend == "finite-difference" else 1e-9)
    assert info.converged
    torch.testing.assert_close(info.losses, losses)


def everything(game, optimizer):
    stored = optimizer.state_dict()
    return (
        oracles.snapshot(*games.modules(game)),
        stored["state"],
        stored["memory"],
        stored.get("base", {}).get("memory"),
    )


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Averaged(optim.DirectionOptimizer):
    """Its settings have names that our own methods restrict."""

    def __init__(self, game, base, *, beta=2.0, steps=0):
        super().__init__(game, base, beta=beta, steps=steps)

    def direction(self, point):
        self.steps += 1
        self.memory.setdefault("fields", []).append(point.field())
        self.memory.setdefault("total", 0 * point.field()).add_(point.jacobian().T @ point.field())
        return sum(self.memory["fields"]) + self.beta * self.memory["total"]
