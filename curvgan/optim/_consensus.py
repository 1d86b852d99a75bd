"""Consensus optimization."""

from collections.abc import Mapping

import torch
from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import CLIPPING, DirectionOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._settings import NOT_NEGATIVE, Strength, per_player


class Consensus(DirectionOptimizer):
    """Consensus optimization (Mescheder, Nowozin and Geiger 2017), which follows ``xi + gamma J^T xi``.

    The second term is the gradient of half the field's squared norm.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        gamma: The weight of the second term: a number, or one for each player.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.Consensus(game, torch.optim.RMSprop(game.parameters(), lr=1e-4))
        >>> optimizer.step(real, z).products
        1
    """

    checks = {**CLIPPING, "gamma": per_player(NOT_NEGATIVE)}
    gamma: Strength

    def __init__(self, game: Game, base: Base, *, gamma: Strength = 10.0, max_grad_norm: float | None = None) -> None:
        super().__init__(game, base, gamma=gamma, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        product = point.jacobian(columns=self._needed).T @ xi
        if isinstance(self.gamma, Mapping):
            return torch.addcmul(xi, product, point.join(self.gamma), out=product)
        return torch.add(xi, product, alpha=self.gamma, out=product)

    def _takes_one_pass(self) -> bool:
        return type(self).direction is Consensus.direction and "direction" not in vars(self)
