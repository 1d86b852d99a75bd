"""Built-in games on which second-order methods are known to win. They are built as a user's own models are."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import losses, models
from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._game.game import Game
from curvgan._runs.model.setup import Setup

MAX_POINTS = 100_000


def poisson(device: torch.device, dtype: torch.dtype, points: int = 400, width: int = 50) -> Setup:
    """D bets on the residuals of G at fixed points. The score is G's relative distance from the solution."""
    _require_points(points)
    G, D = models.poisson(width=width)
    places, on_edge = G.collocation(points)
    batch = places.to(device, dtype), on_edge.to(device)
    return Setup(
        Game({"G": G.to(device, dtype), "D": D.to(device, dtype)}, losses.Wager(G, D), maximize="D"),
        lambda: batch,
        score=G.error,
    )


def prisoners(device: torch.device, dtype: torch.dtype, discount: float = 0.96) -> Setup:
    """The iterated prisoner's dilemma. The score is the mean loss per round, minus the 1 that mutual cooperation costs.

    Each player has five logits of cooperating: one for the start, and one after each outcome as that player sees it.
    """
    if not 0 <= discount < 1:
        raise CurvganError(f"{flag('discount')} must be from 0 up to 1, not {discount}.")
    x, y = (nn.Parameter(torch.randn(5).to(device, dtype)) for _ in range(2))
    # The columns are the outcomes: both cooperate, only x does, only y does, neither does.
    years = x.new_tensor([[1, 3, 0, 2], [1, 0, 3, 2]])

    def loss() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        p = x.sigmoid()
        q = y[[0, 1, 3, 2, 4]].sigmoid()
        chances = torch.stack([p * q, p * (1 - q), (1 - p) * q, (1 - p) * (1 - q)], 1)
        visits = torch.linalg.solve(torch.eye(4).to(x) - discount * chances[1:].T, chances[0])
        totals = years @ visits
        return {"x": totals[0], "y": totals[1]}, {"loss_a_round": (1 - discount) * totals.mean()}

    return Setup(Game({"x": x, "y": y}, loss), tuple, score=lambda: loss()[1]["loss_a_round"] - 1)


def gaussian(device: torch.device, dtype: torch.dtype, points: int = 10_000, variance: float = 0.05) -> Setup:
    """G shifts noise towards ``N(0, diag(1, variance))``, against a linear logistic D (Zhang et al. 2020).

    The score is the distance from the solution, at which the two samples have one mean and D is zero.
    """
    _require_points(points)
    if not 0 < variance < torch.inf:
        raise CurvganError(f"{flag('variance')} must be a finite number above zero, not {variance}.")
    deviations = torch.tensor([1, variance**0.5], dtype=torch.float64)
    real, noise = (torch.randn(2, points, 2) * deviations).to(device, dtype)
    shift, weight = (nn.Parameter((0.03 * torch.randn(2)).to(device, dtype)) for _ in range(2))

    def loss(real: Tensor, noise: Tensor) -> Tensor:
        return F.softplus(-real @ weight).mean() + F.softplus((noise + shift) @ weight).mean()

    def distance() -> Tensor:
        return torch.cat([shift - (real - noise).mean(0), weight]).norm()

    return Setup(Game({"G": shift, "D": weight}, loss, maximize="G"), lambda: (real, noise), score=distance)


def _require_points(points: int) -> None:
    if not 8 <= points <= MAX_POINTS:
        raise CurvganError(f"{flag('points')} must be from 8 to {MAX_POINTS:,}, not {points}.")


GAMES: dict[str, Callable[..., Setup]] = {"poisson": poisson, "ipd": prisoners, "gaussian": gaussian}
