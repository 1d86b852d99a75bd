"""Symplectic gradient adjustment."""

import torch
from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import CLIPPING, DirectionOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._settings import NUMBER, SWITCH, Strength, per_player

ALIGNMENT_BIAS = 0.1


class SGA(DirectionOptimizer):
    """Symplectic gradient adjustment (Balduzzi et al. 2018), which follows ``xi + lam A^T xi`` with ``A = (J - J^T) /
    2``.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        lam: The weight of the adjustment: a number, or one for each player.
        align: Multiply ``lam`` by ``sign(<xi, h> <A^T xi, h> / n + 0.1)``, where ``h = J^T xi`` and ``n`` is the length
            of ``xi``.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> info = curvgan.optim.SGA(game, torch.optim.RMSprop(game.parameters(), lr=1e-4)).step(real, z)
    """

    checks = {**CLIPPING, "lam": per_player(NUMBER), "align": SWITCH}
    lam: Strength
    align: bool

    def __init__(
        self, game: Game, base: Base, *, lam: Strength = 1.0, align: bool = True, max_grad_norm: float | None = None
    ) -> None:
        super().__init__(game, base, lam=lam, align=align, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        if self.align:
            J = point.jacobian()
            h = J.T @ xi
            adjustment = (h - J @ xi) / 2
            adjustment *= torch.sign((xi @ h) * (adjustment @ h) / len(xi) + ALIGNMENT_BIAS)
        else:
            # The diagonal blocks cancel in A. In a zero-sum game, what remains of J is antisymmetric already.
            adjustment = point.jacobian(off_diagonal=True, columns=self._needed).T @ xi
            if not point.zero_sum:
                adjustment = (adjustment - point.jacobian(off_diagonal=True, rows=self._needed) @ xi) / 2
        return xi + point.scaled(self.lam, adjustment)
