"""Methods with a leader ``x``, who foresees that the follower ``y`` will minimise its own loss."""

from functools import partial

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.linalg import Operator, identity, minres
from curvgan.linalg._solvers import restarted_gmres
from curvgan.optim._base import CLIPPING, SOLVING, DirectionOptimizer, Solver, StepOptimizer, leader_and_follower
from curvgan.optim._bases import Base, Groups
from curvgan.optim._settings import COUNT, NOT_NEGATIVE, PLAYER, Strength
from curvgan.optim._stored import require_game


def damped(A: Operator, damping: float) -> Operator:
    return A + damping * identity(A) if damping else A


class Stackelberg(DirectionOptimizer):
    """Stackelberg learning (Fiez et al. 2020), in which the leader descends its total derivative.

    That is ``g_x - C^T (Q + damping)^-1 grad_y f_x``, for the leader ``x`` with loss ``f_x`` and gradient ``g_x``.
    ``Q`` is the follower's own Hessian, and ``C`` is the derivative of the follower's gradient in the leader's weights.

    Args:
        game: A game with two players.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        leader: The leader's name. The default is G, or else the first player.
        damping: Added to the diagonal of ``Q``.
        rtol: As for ``CGD``.
        max_iter: As for ``CGD``.
        solver: As for ``CGD``.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> optimizer = curvgan.optim.Stackelberg(game, torch.optim.SGD(game.parameters()), damping=10.0)
        >>> info = optimizer.step(real, z)
    """

    checks = {**CLIPPING, **SOLVING, "leader": PLAYER, "damping": NOT_NEGATIVE}
    leader: str
    damping: float

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        leader: str | None = None,
        damping: float = 0.0,
        rtol: float = 1e-5,
        max_iter: int = 100,
        solver: Solver | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        leader = leader or ("G" if "G" in require_game(game).players else None)
        leader, _ = leader_and_follower(game, "Stackelberg", leader=leader)
        settings = {"damping": damping, "rtol": rtol, "max_iter": max_iter, "max_grad_norm": max_grad_norm}
        super().__init__(game, base, solver=solver, leader=leader, **settings)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        x, y = leader_and_follower(self.game, "Stackelberg", leader=self.leader)
        Q = damped(point.block(y, y), self.damping)
        C = point.block(y, x)
        return xi - point.join({x: C.T @ self.solve(Q, point.grad(x, wrt=y), minres)})

    def _follows_its_gradient(self, player: str) -> bool:
        return player != self.leader


class FollowTheRidge(StepOptimizer):
    """Follow-the-Ridge (Wang et al. 2020), in which the follower corrects for the leader's move.

    The follower's step is ``dy = -lr g_y - (Q + damping)^-1 C dx``, with the symbols of ``Stackelberg``. In a
    general-sum game the leader descends its total derivative, which takes a second solve.

    Args:
        game: A game with two players.
        lr: The learning rate: a number, or one for each player.
        follower: The follower's name. The default is the second player.
        damping: Added to the diagonal of the follower's Hessian ``Q``.
        rtol: As for ``CGD``.
        max_iter: As for ``CGD``.
        restart: As for ``CGD``.
        solver: As for ``CGD``.
        groups: As for ``CGD``.

    Examples:
        >>> info = curvgan.optim.FollowTheRidge(game, lr=0.05, damping=10.0).step(real, z)
    """

    checks = {**SOLVING, "follower": PLAYER, "damping": NOT_NEGATIVE, "restart": COUNT}
    follower: str
    damping: float
    restart: int

    def __init__(
        self,
        game: Game,
        *,
        lr: Strength = 1e-3,
        follower: str | None = None,
        damping: float = 1e-2,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        solver: Solver | None = None,
        groups: Groups = (),
    ) -> None:
        _, follower = leader_and_follower(game, "Follow-the-Ridge", follower=follower)
        settings = {"follower": follower, "damping": damping, "rtol": rtol, "max_iter": max_iter, "restart": restart}
        super().__init__(game, lr=lr, groups=groups, solver=solver, **settings)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.field()
        x, y = leader_and_follower(self.game, "Follow-the-Ridge", follower=self.follower)
        Q = damped(point.block(y, y), self.damping)
        C = point.block(y, x)
        solve = partial(self.solve, Q, solver=partial(restarted_gmres, restart=self.restart))
        if not point.zero_sum:
            xi -= point.join({x: C.T @ solve(point.grad(x, wrt=y))})
        step = self.learning_rates() * xi
        if self._needed == (x,):
            return step
        return step - point.join({y: solve(C @ point.split(step)[x])})
