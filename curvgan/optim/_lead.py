"""Least-action dynamics."""

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import StepOptimizer
from curvgan.optim._bases import Groups
from curvgan.optim._settings import NUMBER, Strength, per_player


class LEAD(StepOptimizer):
    """``dz = momentum dz' - lr xi - alpha J_o dz'``, where ``dz'`` is the last move (Hemmat et al. 2020)."""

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
        if last is not None and last.shape == move.shape:  # freezing a parameter starts afresh
            move += point.scaled(self.momentum, last) - point.scaled(
                self.alpha, point.jacobian(off_diagonal=True) @ last
            )
        self.memory["move"] = move
        return -move
