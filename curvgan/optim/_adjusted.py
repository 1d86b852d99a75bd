"""Methods that adjust the field by products with the Jacobian. ``max_grad_norm`` clips the adjusted direction."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.optim import Optimizer

from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan.optim import _directions
from curvgan.optim._base import Step
from curvgan.optim._wrapper import Wrapper


class _Adjusted(Wrapper):
    @abstractmethod
    def _direction(self, point: Point, xi: Tensor) -> Tensor: ...

    def _step(self, step: Step) -> None:
        with step.using() as (point, xi):
            direction = self._direction(point, xi)
        self._descend(step, point, direction)


class Consensus(_Adjusted):
    """``xi + gamma J^T xi``: also descends half the field's squared norm (Mescheder, Nowozin and Geiger 2017)."""

    gamma: float

    def __init__(self, game: Game, base: Optimizer, *, gamma: float = 10.0, max_grad_norm: float | None = None) -> None:
        super().__init__(game, base, gamma=gamma, max_grad_norm=max_grad_norm)

    def _direction(self, point: Point, xi: Tensor) -> Tensor:
        return _directions.consensus(point, xi, self.gamma)


class SGA(_Adjusted):
    """``xi + lam A^T xi`` with ``A = (J - J^T) / 2``: symplectic gradient adjustment (Balduzzi et al. 2018).

    ``align`` multiplies ``lam`` by ``sign(<xi, h> <A^T xi, h> / n + 0.1)``, where ``h = J^T xi`` and ``n`` counts
    the scalars in ``xi``.
    """

    lam: float
    align: bool

    def __init__(
        self, game: Game, base: Optimizer, *, lam: float = 1.0, align: bool = True, max_grad_norm: float | None = None
    ) -> None:
        super().__init__(game, base, lam=lam, align=align, max_grad_norm=max_grad_norm)

    def _direction(self, point: Point, xi: Tensor) -> Tensor:
        return _directions.sga(point, xi, self.lam, self.align)


class _Anticipating(_Adjusted):
    eta: float | None

    def __init__(
        self, game: Game, base: Optimizer, *, eta: float | None = None, max_grad_norm: float | None = None
    ) -> None:
        super().__init__(game, base, eta=eta, max_grad_norm=max_grad_norm)

    def _expected_rates(self, point: Point, xi: Tensor) -> Tensor:
        return self._rates(point.layout) if self.eta is None else torch.full_like(xi, self.eta)


class LCGD(_Anticipating):
    """``xi - eta J_o xi``: each player answers the others' next gradient step (Schäfer and Anandkumar 2019).

    ``eta`` is the step size expected of the others. By default it is each parameter's current learning rate.
    """

    def _direction(self, point: Point, xi: Tensor) -> Tensor:
        return _directions.look_ahead(point, xi, self._expected_rates(point, xi))


class LOLA(_Anticipating):
    """LCGD, less ``eta sum_j J[j,i]^T grad_j loss_i``: each also shapes the others' steps (Foerster et al. 2018)."""

    def _direction(self, point: Point, xi: Tensor) -> Tensor:
        return _directions.lola(point, xi, self._expected_rates(point, xi))
