"""Every optimizer on four games of two scalars, and on the covariance game over step sizes."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import curvgan
from curvgan import optim, studies
from curvgan.studies import Table, publish, run_jobs


def sgd(game: curvgan.Game, rate: float) -> torch.optim.SGD:
    return torch.optim.SGD(game.parameters(), rate)


# Each builds an optimizer from the game and the step size.
METHODS: dict[str, Callable[[curvgan.Game, float], optim.DirectionOptimizer]] = {
    "simultaneous": lambda game, rate: optim.Simultaneous(game, sgd(game, rate)),
    "alternating": lambda game, rate: optim.Alternating(game, sgd(game, rate), steps={game.players[-1]: 1}),
    "extragradient": lambda game, rate: optim.Extragradient(game, sgd(game, rate)),
    "optimistic": lambda game, rate: optim.Optimistic(game, sgd(game, rate)),
    "lcgd": lambda game, rate: optim.LCGD(game, sgd(game, rate)),
    "lola": lambda game, rate: optim.LOLA(game, sgd(game, rate)),
    "consensus": lambda game, rate: optim.Consensus(game, sgd(game, rate), gamma=1.0),
    "sga": lambda game, rate: optim.SGA(game, sgd(game, rate), align=False),
    "cgd": lambda game, rate: optim.CGD(game, lr=rate),
    "acgd": lambda game, rate: optim.ACGD(game, lr=rate),
    "follow-the-ridge": lambda game, rate: optim.FollowTheRidge(game, lr=rate, damping=0.1, max_iter=5),
}
# What x minimises, the start, and the step size. Each game's solution is the origin.
GAMES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], tuple[float, float], float]] = {
    "bilinear: xy": (lambda x, y: x * y, (1, 1), 0.2),
    "quadratic: 3x² - 3y² + xy": (lambda x, y: 3 * x**2 - 3 * y**2 + x * y, (1, 1), 0.2),
    "Dirac: log sigmoid(xy)": (lambda x, y: F.logsigmoid(x * y), (1, 1), 0.2),
    "ridge: 4xy - 3x² - y²": (lambda x, y: 4 * x * y - 3 * x**2 - y**2, (5, 7), 0.05),
}
RATES = (0.005, 0.025, 0.1, 0.4)
DIVERGED = 1e3


def descend(game: curvgan.Game, method: str, rate: float, steps: int, read: Callable[[], Tensor]) -> list[list[float]]:
    optimizer = METHODS[method](game, rate)
    readings = [read()]
    with suppress(curvgan.CurvganError), warnings.catch_warnings():
        warnings.simplefilter("ignore", curvgan.CurvganWarning)  # The solves are cut off on purpose.
        while len(readings) <= steps and readings[-1].norm() < DIVERGED:
            optimizer.step()
            readings.append(read())
    return torch.stack(readings).tolist()


def trajectory(job: tuple[str, str, int]) -> list[list[float]]:
    name, method, steps = job
    f, start, rate = GAMES[name]
    x, y = (torch.tensor(float(value), dtype=torch.float64, requires_grad=True) for value in start)
    game = curvgan.Game({"x": x, "y": y}, lambda: f(x, y), maximize="y")
    return descend(game, method, rate, steps, lambda: curvgan.analysis.weights(game))


def covariance(job: tuple[float, str, int]) -> float | None:
    """The last residual over the first, or ``None`` if the method diverged."""
    rate, method, steps = job
    torch.manual_seed(0)
    U = torch.randn(20, 20).double()
    R, noise = torch.rand(2, 20, 20).double() - 0.5
    W = (R @ R.T).requires_grad_()
    V = (U + noise).requires_grad_()
    game = curvgan.Game({"W": W, "V": V}, lambda: (W * (V @ V.T - U @ U.T)).sum(), maximize="V")
    residuals = descend(
        game, method, rate, steps, lambda: ((W + W.T).norm() / 2 + (V @ V.T - U @ U.T).norm()).detach()[None]
    )
    return residuals[-1][0] / residuals[0][0] if len(residuals) > steps else None


def main(quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """Draw the trajectories, and tabulate the distance left after 200 steps and the residual after 1,000."""
    toys = list(product(GAMES, METHODS, [3 if quick else 200]))
    rated = list(product(RATES, METHODS, [1 if quick else 1000]))
    paths = {job[:2]: path for job, path in zip(toys, run_jobs(trajectory, toys, workers), strict=True)}
    ratios = {job[:2]: ratio for job, ratio in zip(rated, run_jobs(covariance, rated, workers), strict=True)}

    figure, panels = studies.figure(len(GAMES), len(METHODS), size=(14, 5.6), sharex="row", sharey="row")
    distances = {}
    for axes, ((name, method), path) in zip(panels.flat, paths.items(), strict=True):
        reach = 2.2 * max(GAMES[name][1])
        end = float(torch.tensor(path[-1]).norm())
        distances[name, method] = end if len(path) > toys[0][2] else None
        axes.plot(*zip(*path, strict=True), linewidth=0.6, color="C0" if end < 0.1 * reach else "C3")
        axes.plot(0, 0, "k+", *path[0], "k.")
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xticks=[], yticks=[])
        axes.set_title(method if name == toys[0][0] else "", fontsize=9)
        axes.set_ylabel(name.replace(": ", "\n") if method == toys[0][1] else "", fontsize=9)
    results: dict[tuple[Any, str], float | None] = {**distances, **ratios}
    numbers = {method: {str(column): results[column, method] for column in (*GAMES, *RATES)} for method in METHODS}
    rows = [
        [method, *("diverges" if v is None else f"{v:.2g}" for v in own.values())] for method, own in numbers.items()
    ]
    headers = "method", *(name.partition(":")[0] for name in GAMES), *(f"cov.\n{rate}" for rate in RATES)
    publish(out, "toy_games", figure, Table(headers, rows), numbers)


if __name__ == "__main__":
    tyro.cli(main)
