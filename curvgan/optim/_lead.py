"""Least-action dynamics."""

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import StepOptimizer
from curvgan.optim._bases import Groups
from curvgan.optim._settings import NUMBER, Strength, per_player


class LEAD(StepOptimizer):
    """Least-action dynamics (Hemmat et al. 2020): ``dz = momentum dz' - lr xi - alpha J_o dz'``, where ``dz'`` is the
    previous step.

    Args:
        game: The game.
        lr: The learning rate: a number, or one for each player.
        alpha: The weight of the coupling term: a number, or one for each player.
        momentum: The weight of the previous step: a number, or one for each player.
        groups: As for ``CGD``.

    Examples:
        >>> info = curvgan.optim.LEAD(game, lr=0.05, alpha=0.02).step(real, z)
    """

    checks = {"alpha": per_player(NUMBER), "momentum": per_player(NUMBER)}
    alpha: Strength
    momentum: Strength

    def __init__(
        self, game: Game, *, lr: Strength = 0.1, alpha: Strength = 0.1, momentum: Strength = 0.0, groups: Groups = ()
    ) -> None:
        super().__init__(game, lr=lr, groups=groups, alpha=alpha, momentum=momentum)

    def direction(self, point: Linearization) -> Tensor:
        move = -self.learning_rates() * point.field()
        last = self.memory.get("move")
        # Freezing a parameter changes the shape, and the method then starts afresh.
        last = last if last is not None and last.shape == move.shape else None
        if last is not None:
            coupling = point.jacobian(off_diagonal=True, rows=self._needed) @ last
            move += point.scaled(self.momentum, last) - point.scaled(self.alpha, coupling)
        self.memory["move"] = move
        if point.movers != point.players:  # A player who waits keeps the last move that it really made.
            made = {player: point.split(move)[player] for player in point.movers}
            self.memory["move"] = point.join(made if last is None else point.split(last) | made)
        return -move
