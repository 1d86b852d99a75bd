"""Methods in which each player foresees the others' next gradient step, of size ``eta``."""

import torch
from torch import Tensor

from curvgan._game.flat import Names
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import CLIPPING, DirectionOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._settings import NOT_NEGATIVE, SHARE, SWITCH, Strength, optional, per_player


class _Anticipating(DirectionOptimizer):
    checks = {**CLIPPING, "eta": optional(per_player(NOT_NEGATIVE)), "look_ahead": SWITCH, "a": SHARE, "b": SHARE}
    eta: Strength | None

    def _expected_rates(self, point: Linearization) -> Tensor:
        return self.learning_rates() if self.eta is None else point.join(self.eta)

    def _response(self, point: Linearization, xi: Tensor, players: Names | None) -> Tensor:
        """``J_o eta xi``: how the others' steps will change each player's gradient."""
        return point.jacobian(off_diagonal=True, rows=players) @ (self._expected_rates(point) * xi)

    def _shaping(self, point: Linearization, players: Names | None, response: Tensor | None = None) -> Tensor:
        """``eta chi``, or ``sum_j J[j,i]^T eta_j grad_j loss_i``: how each player's move changes the others' steps."""
        if point.zero_sum and response is not None:
            return response
        eta = point.split(self._expected_rates(point))
        chi: dict[str, Tensor | float] = {}
        for i in players or point.players:
            chi[i] = sum(point.block(j, i).T @ (eta[j] * point.grad(i, wrt=j)) for j in point.players if j != i)
        return point.join(chi)


class LCGD(_Anticipating):
    """Linearized competitive gradient descent, which follows ``xi - eta J_o xi`` (Schäfer and Anandkumar 2019).

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        eta: The step size that the other players are expected to take: a number, or one for each player. The default is
            each parameter's learning rate.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.LCGD(game, torch.optim.SGD(game.parameters(), lr=0.01))
        >>> info = optimizer.step(real, z)
    """

    def __init__(
        self, game: Game, base: Base, *, eta: Strength | None = None, max_grad_norm: float | None = None
    ) -> None:
        super().__init__(game, base, eta=eta, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        return xi - self._response(point, xi, self._needed)


class LOLA(_Anticipating):
    """Learning with opponent-learning awareness (Foerster et al. 2018), which follows LCGD's direction minus ``eta
    chi``.

    The shaping term ``chi`` is the effect that a player's move has on its own loss by changing the others' next steps.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        eta: As for ``LCGD``.
        look_ahead: Include LCGD's term, as Letcher et al. (2019) do. The original paper leaves it out.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.LOLA(game, torch.optim.SGD(game.parameters(), lr=0.01))
        >>> info = optimizer.step(real, z)
    """

    implied = {"look_ahead": True}
    look_ahead: bool

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        eta: Strength | None = None,
        look_ahead: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(game, base, eta=eta, look_ahead=look_ahead, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        if not self.look_ahead:
            return xi - self._shaping(point, self._needed)
        response = self._response(point, xi, self._needed)
        return xi - response - self._shaping(point, self._needed, response)


class SOS(_Anticipating):
    """Stable opponent shaping (Letcher et al. 2019), which follows LCGD's direction minus a share ``p`` of LOLA's ``eta
    chi``.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        eta: As for ``LCGD``.
        a: ``p`` is kept small enough that a share ``1 - a`` of LCGD's direction remains.
        b: ``p`` falls towards zero once ``|xi| < b``.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.SOS(game, torch.optim.SGD(game.parameters(), lr=0.01))
        >>> info = optimizer.step(real, z)
    """

    a: float
    b: float

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        eta: Strength | None = None,
        a: float = 0.5,
        b: float = 0.1,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(game, base, eta=eta, a=a, b=b, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        # The share p depends on all players' parts, whoever's turn it is.
        response = self._response(point, xi, None)
        xi_0 = xi - response
        shaping = self._shaping(point, None, response)
        opposition = shaping @ xi_0
        p_1 = torch.where(opposition > 0, self.a * (xi_0 @ xi_0) / opposition, 1).clamp_max(1)
        p_2 = torch.where(xi @ xi < self.b**2, xi @ xi, 1)
        return xi_0 - torch.minimum(p_1, p_2) * shaping
