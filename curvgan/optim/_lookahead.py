"""Lookahead for games."""

from typing import Any

from torch.optim import Optimizer

from curvgan._game.game import Game
from curvgan.optim._base import DirectionOptimizer, WrappingOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._first_order import Simultaneous
from curvgan.optim._settings import COUNT, SHARE
from curvgan.optim._step import Step


class Lookahead(WrappingOptimizer):
    """Lookahead for games (Chavdarova et al. 2021). After every ``k`` steps, all players go back to ``z_0 + alpha (z_k
    - z_0)``.

    Args:
        game: The game.
        base: Any curvgan optimizer of this game, or a torch optimizer, which gives simultaneous descent.
        k: The number of steps between returns.
        alpha: The share of those steps' progress that is kept.

    Examples:
        >>> info = curvgan.optim.Lookahead(game, curvgan.optim.CGD(game), k=5).step(real, z)
    """

    checks = {"k": COUNT, "alpha": SHARE}
    base: DirectionOptimizer
    k: int
    alpha: float

    def __init__(self, game: Game, base: Base, *, k: int = 5, alpha: float = 0.5) -> None:
        super().__init__(game, base, k=k, alpha=alpha)

    def _usable(self, game: Game, base: Any) -> Optimizer:
        return super()._usable(game, base) if isinstance(base, DirectionOptimizer) else Simultaneous(game, base)

    def _advance(self, step: Step) -> None:
        parameters = self._listed()
        if not self.memory:
            self.memory = {"start": [parameter.detach().clone() for parameter in parameters], "steps": 0}
        self._run(self.base, step)
        self.memory["steps"] += 1
        if self.memory["steps"] >= self.k:
            step.snapshot.keep(parameters)
            for parameter, start in zip(parameters, self.memory["start"], strict=False):
                if parameter.requires_grad:
                    parameter.lerp_(start, 1 - self.alpha)
            self.memory = {}
