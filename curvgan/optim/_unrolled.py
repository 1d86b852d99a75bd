"""Unrolled GANs.

The follower's steps are ``y_(k+1) = y_k - lr g_y(x, y_k)``, and the leader ``x`` descends ``f_x(x, y_n)``. By the chain
rule, its gradient starts as that of ``f_x`` at the last weights, and each step back subtracts ``lr`` times its product
with the follower's rows of the Jacobian at that step's weights.
"""

from contextlib import ExitStack

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.point import Point
from curvgan._torch.layout import laid_out_as
from curvgan.optim._base import CLIPPING, DirectionOptimizer, leader_and_follower
from curvgan.optim._bases import Base
from curvgan.optim._settings import NOT_NEGATIVE, PLAYER, WHOLE
from curvgan.optim._stored import require_game


class Unrolled(DirectionOptimizer):
    """Unrolled GANs (Metz et al. 2017), in which the leader differentiates through the follower's next steps.

    The leader's direction is the total derivative of its loss after ``steps`` plain gradient steps of the follower. The
    follower's direction is its ordinary gradient. The inner steps use the step's batch, buffers and random draws, and
    leave no trace. Memory grows in proportion to their number.

    Args:
        game: A game with two players.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        follower: The follower's name. The default is D, or else the second player.
        steps: The number of inner steps. With 0 this is simultaneous descent.
        inner_lr: The learning rate of the inner steps.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.Unrolled(game, torch.optim.Adam(game.parameters()), steps=5, inner_lr=0.1)
        >>> optimizer.step(real, z).products
        5
    """

    checks = {**CLIPPING, "follower": PLAYER, "steps": WHOLE, "inner_lr": NOT_NEGATIVE}
    follower: str
    steps: int
    inner_lr: float

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        follower: str | None = None,
        steps: int = 5,
        inner_lr: float = 0.1,
        max_grad_norm: float | None = None,
    ) -> None:
        follower = follower or ("D" if "D" in require_game(game).players else None)
        _, follower = leader_and_follower(game, "Unrolled", follower=follower)
        super().__init__(game, base, follower=follower, steps=steps, inner_lr=inner_lr, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        assert isinstance(point, Point)
        xi = point.field()
        if self.steps:
            x, y = leader_and_follower(self.game, "Unrolled", follower=self.follower)
            point.connections.leaders.add(x)
            parts = point.split(xi)
            compiled = point.unrolled_gradient(x, y, self.steps, self.inner_lr)
            parts[x].copy_(self._point_by_point(point, x, y, parts[y]) if compiled is None else compiled)
        return xi

    def _point_by_point(self, point: Point, x: str, y: str, gradient: Tensor) -> Tensor:
        """Return the leader's direction by calling the loss at each of the follower's weights, on any backend."""
        step = self._under_way()
        parameters = [point.layout.parameters[index] for index in point.layout.indices([y])]
        weights = [parameter.detach() for parameter in parameters]
        with ExitStack() as unrolling:
            # Each point is used while its own weights are in place, so the blocks end in the opposite order.
            visited = []
            for done in range(1, self.steps + 1):
                pairs = zip(weights, point.layout.split(gradient, [y]).values(), strict=True)
                weights = [laid_out_as(weight, weight.add(piece, alpha=-self.inner_lr)) for weight, piece in pairs]
                block = unrolling.enter_context(ExitStack())
                block.enter_context(point.rewound())
                block.enter_context(step.snapshot.nested().substitute(parameters, weights))
                if done < self.steps:
                    inner = block.enter_context(step.point(second_order=True, wanted=[y]))
                    gradient = inner.grad(y)
                    visited.append((inner, block))
            with block, step.point(second_order=False, wanted=[x], is_reported=False) as last:
                total = last.whole_gradient(x)
            for inner, block in reversed(visited):
                with block:
                    inner.expect_one_pass()
                    total.sub_(inner.jacobian(rows=[y]).T @ total, alpha=self.inner_lr)
        # The follower's first weights depend on nothing, so only the leader's part of the last product is needed.
        parts = point.split(total)
        return parts[x].sub_(point.block(y, x).T @ parts[y], alpha=self.inner_lr)

    def _follows_its_gradient(self, player: str) -> bool:
        return player == self.follower
