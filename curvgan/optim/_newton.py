"""Newton's method for minimax problems (Zhang, Wu, Poupart and Yu 2020)."""

from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.linalg import diagonal, minres
from curvgan.optim._base import SOLVING, Solver, StepOptimizer, leader_and_follower
from curvgan.optim._bases import Groups
from curvgan.optim._settings import NOT_NEGATIVE, PLAYER, Strength
from curvgan.optim._stackelberg import damped


class GDN(StepOptimizer):
    """Gradient descent-Newton (Zhang et al. 2020), for zero-sum games.

    The leader takes a gradient step. The follower then takes a whole Newton step at the leader's new weights.

    Args:
        game: The game.
        lr: The leader's learning rate.
        follower: The player who takes the Newton step. The default is the second player.
        damping: Added to the diagonal of the follower's Hessian.
        rtol: As for ``CGD``.
        max_iter: As for ``CGD``.
        solver: As for ``CGD``.
        groups: As for ``CGD``.

    Examples:
        >>> info = curvgan.optim.GDN(game, lr=0.1, damping=10.0).step(real, z)
    """

    checks = {**SOLVING, "follower": PLAYER, "damping": NOT_NEGATIVE}
    follower: str
    damping: float

    def __init__(
        self,
        game: Game,
        *,
        lr: Strength = 1e-3,
        follower: str | None = None,
        damping: float = 0.0,
        rtol: float = 1e-5,
        max_iter: int = 100,
        solver: Solver | None = None,
        groups: Groups = (),
    ) -> None:
        _, follower = leader_and_follower(game, type(self).__name__, follower=follower)
        if game.maximize is None:
            raise CurvganError(f"{type(self).__name__} is for zero-sum games. Declare maximize=, or use Stackelberg.")
        settings = {"follower": follower, "damping": damping, "rtol": rtol, "max_iter": max_iter}
        super().__init__(game, lr=lr, groups=groups, solver=solver, **settings)

    def direction(self, point: Linearization) -> Tensor:
        x, y = leader_and_follower(self.game, type(self).__name__, follower=self.follower)
        step = self.learning_rates() * point.join({x: self._leader_direction(point, x, y)})
        if self._needed == (x,):
            return step
        point.close()  # Closing this point frees its memory for the next one.
        with self.linearize_at(-step) as moved:
            return step + moved.join({y: self.solve(damped(moved.block(y, y), self.damping), moved.grad(y), minres)})

    def _leader_direction(self, point: Linearization, x: str, y: str) -> Tensor:
        return point.grad(x)


class CompleteNewton(GDN):
    """The complete Newton method (Zhang et al. 2020). It is ``GDN`` with a Newton step for the leader too.

    The leader's matrix is ``P - B Q^-1 C``, where ``P`` and ``Q`` are the leader's and the follower's own Hessians, and
    ``B`` and ``C`` are the mixed blocks.

    Args:
        game: The game.
        lr: The share of its Newton step that the leader takes.
        follower: As for ``GDN``.
        damping: Added to the diagonals of both players' Hessians.
        rtol: As for ``CGD``.
        max_iter: As for ``CGD``.
        solver: As for ``CGD``.
        groups: As for ``CGD``.

    Examples:
        >>> info = curvgan.optim.CompleteNewton(game, damping=20.0).step(real, z)
    """

    def __init__(
        self,
        game: Game,
        *,
        lr: Strength = 1.0,
        follower: str | None = None,
        damping: float = 0.0,
        rtol: float = 1e-5,
        max_iter: int = 100,
        solver: Solver | None = None,
        groups: Groups = (),
    ) -> None:
        super().__init__(
            game, lr=lr, follower=follower, damping=damping, rtol=rtol, max_iter=max_iter, solver=solver, groups=groups
        )

    def _leader_direction(self, point: Linearization, x: str, y: str) -> Tensor:
        """The inverse of ``P - B Q^-1 C`` is a block of the whole Hessian's inverse, so one symmetric solve replaces
        two nested ones.
        """
        hessian = diagonal(point.join({x: 1, y: -1})) @ damped(point.jacobian(), self.damping)
        return point.split(self.solve(hessian, point.join({x: point.grad(x)}), minres))[x]
