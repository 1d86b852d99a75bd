"""Competitive gradient descent: each player answers the others' simultaneous answers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.linalg import Operator, Solution, diagonal, identity
from curvgan.linalg._solvers import conjugate_gradients, restarted_gmres
from curvgan.optim._base import SOLVING, Solver, StepOptimizer
from curvgan.optim._bases import Groups
from curvgan.optim._sample_space import exact_step, factors_of
from curvgan.optim._settings import COUNT, FRACTION, NOT_NEGATIVE, POSITIVE, Strength, optional


def competitive(
    point: Linearization,
    xi: Tensor,
    rates: Tensor,
    *,
    restart: int | None,
    solver: Callable[..., Solution] | None = None,
    **limits: float,
) -> Solution:
    """Solves ``(I + E J_o) d = E xi``. The system is scaled by ``S = sqrt(E)`` on both sides."""
    if point.zero_sum:
        return _zero_sum(point, point.split(xi), point.split(rates), solver, limits)
    S, solve = diagonal(rates.sqrt()), solver or partial(restarted_gmres, restart=restart)
    solution = solve(identity(S) + S @ point.jacobian(off_diagonal=True) @ S, S @ xi, **limits)
    return solution._replace(value=S @ solution.value)


def _zero_sum(
    point: Linearization,
    g: Mapping[str, Tensor],
    rate: Mapping[str, Tensor],
    solver: Callable[..., Solution] | None,
    limits: Mapping[str, Any],
) -> Solution:
    """Eliminating y leaves ``(I + S B E_y B^T S) u = S (g_x - B E_y g_y)``, which is positive definite."""
    x, y = sorted(point.players, key=lambda player: len(g[player]))
    B, C, s = point.block(x, y), point.block(y, x), rate[x].sqrt()
    response = d_y = rate[y] * g[y]

    def apply(p: Tensor) -> Tensor:
        nonlocal response
        response = (C @ (s * p)).mul_(rate[y])
        return torch.addcmul(p, s, B @ response, value=-1)

    A, b = Operator(apply, apply, shape=(len(s), len(s)), dtype=s.dtype, device=s.device), (g[x] - B @ d_y).mul_(s)
    if solver is None:  # d_y = E_y (g_y - C d_x) accumulates from the products that the iterations form anyway
        solver = partial(conjugate_gradients, on_step=lambda alpha: d_y.addcmul_(response, alpha, value=-1))
        solution = solver(apply, b, **limits)
    else:
        solution = solver(A, b, **limits)
        d_y -= rate[y] * (C @ (s * solution.value))
    return solution._replace(value=point.join({x: s * solution.value, y: d_y}))


class _Competitive(StepOptimizer):
    restart: int

    def _solved(self, point: Linearization, xi: Tensor, rates: Tensor, *, is_field: bool = True) -> Tensor:
        step = self._under_way()
        if is_field and self.solver is None and not step.keywords and (factors := factors_of(step.game, step.batch)):
            return self.report(exact_step(point, factors, str(step.game.maximize), step.batch, rates))
        limits = {"rtol": self.rtol, "max_iter": self.max_iter}
        return self.report(competitive(point, xi, rates, restart=self.restart, solver=self.solver, **limits))


class CGD(_Competitive):
    """Competitive gradient descent (Schäfer and Anandkumar 2019): the step solves ``(I + E J_o) dz = -E xi``.

    A zero-sum game is solved by conjugate gradients, at ``2k + 1`` products for ``k`` iterations, and any other by
    restarted GMRES. That of a ``losses.Wager`` is solved exactly, unless ``solver`` or ``alpha`` is given.

    Args:
        lr: The step size ``E``: a number, or one for each player.
        alpha: A weight of its own for the coupling, ``(I + alpha J_o) dz = -E xi``, which is CGO (Vyas et al. 2023).
        rtol: The solve stops when ``|r| <= rtol |b|``.
        restart: The most basis vectors that GMRES keeps.
        solver: Another solver, with the arguments of ``linalg.cg``.
        groups: Parameters with a rate of their own, as ``[{"params": ..., "lr": ...}]``.
    """

    checks = {**SOLVING, "restart": COUNT, "alpha": optional(NOT_NEGATIVE)}
    implied = {"alpha": None}
    alpha: float | None

    def __init__(
        self,
        game: Game,
        *,
        lr: Strength = 1e-3,
        alpha: float | None = None,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        solver: Solver | None = None,
        groups: Groups = (),
    ) -> None:
        settings = {"alpha": alpha, "rtol": rtol, "max_iter": max_iter, "restart": restart}
        super().__init__(game, lr=lr, groups=groups, solver=solver, **settings)

    def direction(self, point: Linearization) -> Tensor:
        xi, rates = point.field(), self.learning_rates()
        if self.alpha == 0:
            return rates * xi
        if self.alpha is not None:
            xi, rates = rates * xi / self.alpha, point.join(self.alpha)
        return self._solved(point, xi, rates, is_field=self.alpha is None)


class ACGD(_Competitive):
    """CGD with RMSProp's step sizes (Schäfer, Zheng and Anandkumar 2020). Other arguments are as for ``CGD``.

    ``v = beta v + (1 - beta) xi^2`` and ``E = lr sqrt(1 - beta^t) / (sqrt(v) + eps)``.
    """

    checks = {**SOLVING, "restart": COUNT, "beta": FRACTION, "eps": POSITIVE}
    beta: float
    eps: float

    def __init__(
        self,
        game: Game,
        *,
        lr: Strength = 1e-4,
        beta: float = 0.99,
        eps: float = 1e-5,
        rtol: float = 1e-3,
        max_iter: int = 100,
        restart: int = 20,
        solver: Solver | None = None,
        groups: Groups = (),
    ) -> None:
        settings = {"beta": beta, "eps": eps, "rtol": rtol, "max_iter": max_iter, "restart": restart}
        super().__init__(game, lr=lr, groups=groups, solver=solver, **settings)

    def direction(self, point: Linearization) -> Tensor:
        xi, rates = point.field(), self.learning_rates()
        squares = xi.square().mul_(1 - self.beta)
        pieces = zip(self.game.parameters(), *(point.unflatten(v).values() for v in (squares, rates)), strict=True)
        for parameter, square, rate in pieces:
            if old := self.state.get(parameter):
                square.add_(old["square_avg"], alpha=self.beta)
            self.state[parameter] = {"step": (count := int(old["step"]) + 1 if old else 1), "square_avg": square}
            rate.mul_(math.sqrt(1 - self.beta**count))
        return self._solved(point, xi, rates.div_(squares.sqrt().add_(self.eps)))
