"""Methods that solve a linear system for the step itself."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._errors import CurvganError, warn
from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan._layout import Layout
from curvgan._linalg.solvers import Solution, gmres
from curvgan.optim import _directions
from curvgan.optim._base import GameOptimizer, Step, require_finite, require_game
from curvgan.optim._settings import checked

Rate = float | Mapping[str, float]
Groups = Iterable[Mapping[str, Any]]


class _Solving(GameOptimizer):
    rtol: float
    max_iter: int
    restart: int

    def __init__(self, game: Game, lr: Rate, groups: Groups, **settings: Any) -> None:
        defaults = {} if isinstance(lr, Mapping) else {"lr": checked("lr", lr)}
        super().__init__(game, _parameter_groups(require_game(game), lr, groups), defaults, **settings)
        self._warned = False

    @abstractmethod
    def _solve(self, step: Step, point: Point, xi: Tensor) -> Solution:
        """The change of the weights."""

    def _step(self, step: Step) -> None:
        with step.using() as (point, xi):
            change, step.info.residual, step.info.converged, step.info.iterations = self._solve(step, point, xi)
        layout = point.layout
        weights = layout.split(change, layout.players)
        for index, piece in weights.items():
            piece += layout.parameters[index]
        require_finite("step", [change, change.new_tensor(step.info.residual)])
        if not step.info.converged and not self._warned:
            warn(
                f"The solve stopped after {step.info.iterations} iterations at residual {step.info.residual:.1e}, "
                f"above rtol={self.rtol:g}. Raise max_iter or lower lr. From here on only info.converged says so."
            )
            self._warned = True
        step.snapshot.keep(layout.parameters)  # for Ctrl-C half-way
        for index, piece in weights.items():
            layout.parameters[index].copy_(piece)


class CGD(_Solving):
    """Competitive gradient descent (Schäfer and Anandkumar 2019): the step solves ``(I + E J_o) dz = -E xi``.

    A zero-sum game is solved by conjugate gradients, at ``2k + 1`` products for ``k`` iterations, and any other by
    restarted GMRES.

    Args:
        lr: The step size ``E``: a number, or one for each player.
        rtol: The solve stops when ``|r| <= rtol |b|``.
        restart: The most basis vectors that GMRES keeps.
        groups: Parameters with a rate of their own, as ``[{"params": ..., "lr": ...}]``.
    """

    def __init__(
        self,
        game: Game,
        *,
        lr: Rate = 1e-3,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        groups: Groups = (),
    ) -> None:
        super().__init__(game, lr, groups, rtol=rtol, max_iter=max_iter, restart=restart)

    def _solve(self, step: Step, point: Point, xi: Tensor) -> Solution:
        rates = self._rates(point.layout)
        return _directions.competitive(point, xi, rates, rtol=self.rtol, max_iter=self.max_iter, restart=self.restart)


class ACGD(_Solving):
    """CGD with RMSProp's step sizes (Schäfer, Zheng and Anandkumar 2020). Other arguments are as for ``CGD``.

    ``v = beta v + (1 - beta) xi^2`` and ``E = lr sqrt(1 - beta^t) / (sqrt(v) + eps)``.
    """

    beta: float
    eps: float

    def __init__(
        self,
        game: Game,
        *,
        lr: Rate = 1e-4,
        beta: float = 0.99,
        eps: float = 1e-5,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        groups: Groups = (),
    ) -> None:
        super().__init__(game, lr, groups, beta=beta, eps=eps, rtol=rtol, max_iter=max_iter, restart=restart)

    def _solve(self, step: Step, point: Point, xi: Tensor) -> Solution:
        rates = self._adapted_rates(step, point.layout, xi)
        return _directions.competitive(point, xi, rates, rtol=self.rtol, max_iter=self.max_iter, restart=self.restart)

    def _adapted_rates(self, step: Step, layout: Layout, xi: Tensor) -> Tensor:
        squares = xi.square().mul_(1 - self.beta)
        rates = self._rates(layout)
        for index, square in layout.split(squares, layout.players).items():
            old = self.state.get(layout.parameters[index])
            if old:
                square.add_(old["square_avg"], alpha=self.beta)
            self.state[layout.parameters[index]] = {"step": int(old["step"]) + 1 if old else 1, "square_avg": square}
        for index, rate in layout.split(rates, layout.players).items():
            rate.mul_(math.sqrt(1 - self.beta ** self.state[layout.parameters[index]]["step"]))
        require_finite("squared gradient", [squares])
        return rates.div_(squares.sqrt().add_(self.eps))


class FollowTheRidge(_Solving):
    """The follower also keeps up with the leader: ``dy = -lr g_y - (Q + damping I)^-1 C dx`` (Wang et al. 2020).

    It is defined for two players. ``follower`` defaults to the second, and the other arguments are as for ``CGD``.
    """

    follower: str
    damping: float

    def __init__(
        self,
        game: Game,
        *,
        lr: Rate = 1e-3,
        follower: str | None = None,
        damping: float = 1e-2,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        groups: Groups = (),
    ) -> None:
        if len(require_game(game).players) != 2:
            raise CurvganError("Follow-the-Ridge has one leader and one follower. For more players use CGD.")
        follower = game.players[1] if follower is None else game.members.require(follower)
        super().__init__(
            game, lr, groups, follower=follower, damping=damping, rtol=rtol, max_iter=max_iter, restart=restart
        )

    def _solve(self, step: Step, point: Point, xi: Tensor) -> Solution:
        solve = partial(gmres, rtol=self.rtol, max_iter=self.max_iter, restart=self.restart)
        return _directions.follow_the_ridge(point, xi, self._rates(point.layout), self.follower, self.damping, solve)


def _parameter_groups(game: Game, lr: Rate, special: Groups) -> list[dict[str, Any]]:
    """One group for each player, frozen parameters included, followed by the special ones."""
    if isinstance(lr, Mapping) and set(lr) != set(game.players):
        raise CurvganError(f"lr names {list(lr)}, but the players are {list(game.players)}. Give each one a rate.")
    unclaimed, extra = set(game.members.paths()), []
    for group in special:
        if not isinstance(group, Mapping) or set(group) != {"params", "lr"}:
            raise CurvganError("Each of groups= is a dict with the keys 'params' and 'lr', and no others.")
        parameters = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        if not parameters or not unclaimed.issuperset(parameters):
            raise CurvganError(
                "A group is empty, repeats a parameter or holds a foreign one. List each of the game's once."
            )
        unclaimed.difference_update(parameters)
        extra.append({"params": parameters, "lr": checked("lr", group["lr"])})
    groups = []
    for player in game.players:
        rate = checked("lr", lr[player] if isinstance(lr, Mapping) else lr)
        if parameters := [parameter for parameter in game.members.owned(player) if parameter in unclaimed]:
            unclaimed.difference_update(parameters)
            groups.append({"params": parameters, "lr": rate, "player": player})
    return groups + extra
