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
    """The leader descends its total derivative, ``g_x - C^T (Q + damping)^-1 grad_y f_x`` (Fiez et al. 2020).

    ``leader`` is by default the player named G, or else the first.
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
        (x, y) = leader_and_follower(self.game, "Stackelberg", leader=self.leader)
        Q = damped(point.block(y, y), self.damping)
        C = point.block(y, x)
        return xi - point.join({x: C.T @ self.solve(Q, point.grad(x, wrt=y), minres)})


class FollowTheRidge(StepOptimizer):
    """The follower also keeps up with the leader: ``dy = -lr g_y - (Q + damping)^-1 C dx`` (Wang et al. 2020).

    In a general-sum game the leader descends its total derivative, as in ``Stackelberg``, which takes a second solve.
    ``follower`` defaults to the second player, and the other arguments are as for ``CGD``.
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
        (x, y) = leader_and_follower(self.game, "Follow-the-Ridge", follower=self.follower)
        Q = damped(point.block(y, y), self.damping)
        C = point.block(y, x)
        solve = partial(self.solve, Q, solver=partial(restarted_gmres, restart=self.restart))
        if not point.zero_sum:
            xi -= point.join({x: C.T @ solve(point.grad(x, wrt=y))})
        step = self.learning_rates() * xi
        return step - point.join({y: solve(C @ point.split(step)[x])})
