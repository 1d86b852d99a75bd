"""Competitive gradient descent: each player answers the others' simultaneous answers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.point import fused
from curvgan.linalg import Solution, diagonal, identity
from curvgan.linalg._solvers import Conjugate, iterate, restarted_gmres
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
        return _zero_sum(point, xi, rates, solver, limits)
    S = diagonal(rates.sqrt())
    solve = solver or partial(restarted_gmres, restart=restart)
    solution = solve(identity(S) + S @ point.jacobian(off_diagonal=True) @ S, S @ xi, **limits)
    return solution._replace(value=S @ solution.value)


def _zero_sum(
    point: Linearization, xi: Tensor, rates: Tensor, solver: Callable[..., Solution] | None, limits: Mapping[str, Any]
) -> Solution:
    """Eliminating y leaves ``(I + S B E_y B^T S) u = S (g_x - B E_y g_y)``, which is positive definite."""
    g = point.split(xi)
    x, y = sorted(point.players, key=lambda player: len(g[player]))
    B = point.block(x, y)
    C = point.block(y, x)
    if solver is not None:
        s, rate, d_y, b = _reduced(point, x, y, xi, rates)
        solution = solver(identity(s) - diagonal(s) @ B @ diagonal(rate) @ C @ diagonal(s), b, **limits)
        return solution._replace(value=point.join({x: (d_x := s * solution.value), y: d_y - rate * (C @ d_x)}))
    s, rate, *state = fused(point, _set_up, (x, y), xi, rates)

    def advance() -> Tensor:
        signed, *state[:] = fused(point, _iteration, (x, y), s, rate, *state)
        return signed

    outcome = iterate(advance, **limits)
    d_y, u, *_ = state
    return Solution(point.join({x: s * u, y: d_y}), *outcome)


def _reduced(point: Linearization, x: str, y: str, xi: Tensor, rates: Tensor) -> tuple[Tensor, ...]:
    """``S``, ``E_y``, ``E_y g_y`` and the right-hand side."""
    g = point.split(xi)
    rate = point.split(rates)
    s = rate[x].sqrt()
    d_y = rate[y] * g[y]
    return s, rate[y], d_y, s * (g[x] - point.block(x, y)(d_y))


def _set_up(point: Linearization, x: str, y: str, xi: Tensor, rates: Tensor) -> tuple[Tensor, ...]:
    *fixed, b = _reduced(point, x, y, xi, rates)
    return *fixed, *Conjugate.at_zero(b)


def _iteration(
    point: Linearization, x: str, y: str, s: Tensor, rate: Tensor, d_y: Tensor, *state: Tensor
) -> tuple[Tensor, ...]:
    """``d_y = E_y (g_y - C d_x)`` accumulates from the products that the iterations form anyway."""
    responses = []

    def apply(p: Tensor) -> Tensor:
        responses.append(rate * point.block(y, x)(s * p))
        return torch.addcmul(p, s, point.block(x, y)(responses[0]), value=-1)

    after, step, signed = Conjugate(*state).advanced(apply)
    return signed, torch.addcmul(d_y, responses[0], step, value=-1), *after


class _Competitive(StepOptimizer):
    restart: int

    def _solved(self, point: Linearization, xi: Tensor, rates: Tensor, *, is_field: bool = True) -> Tensor:
        step = self._under_way()
        if is_field and self.solver is None and not step.keywords and (factors := factors_of(step.game, step.batch)):
            return self.report(exact_step(point, factors, str(step.game.maximize), step.batch, rates))
        limits = {"rtol": self.rtol, "max_iter": self.max_iter}
        return self.report(competitive(point, xi, rates, restart=self.restart, solver=self.solver, **limits))


class CGD(_Competitive):
    """Competitive gradient descent (Schäfer and Anandkumar 2019), whose step solves ``(I + E J_o) dz = -E xi``.

    A zero-sum game is solved by conjugate gradients, which takes ``2k + 1`` products for ``k`` iterations. Any other
    game is solved by restarted GMRES. A game whose loss is a ``losses.Wager`` is solved exactly, unless ``solver`` or
    ``alpha`` is given.

    Args:
        game: The game.
        lr: The step size ``E``: a number, or one for each player.
        alpha: A separate weight for the coupling, ``(I + alpha J_o) dz = -E xi``. This gives CGO (Vyas et al. 2023).
        rtol: The solve stops when its relative residual is at most this.
        max_iter: The solve's iteration limit.
        restart: The number of basis vectors that GMRES keeps.
        solver: Another solver: a function like ``linalg.cg``, or the name of one.
        groups: Parameters with a rate of their own, as ``[{"params": ..., "lr": ...}]``.

    Examples:
        >>> curvgan.optim.CGD(game, lr=0.01).step(real, z).converged
        True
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
        xi = point.field()
        rates = self.learning_rates()
        if self.alpha == 0:
            return rates * xi
        if self.alpha is not None:
            xi = rates * xi / self.alpha
            rates = point.join(self.alpha)
        return self._solved(point, xi, rates, is_field=self.alpha is None)


class ACGD(_Competitive):
    """Adaptive CGD, which uses RMSProp's step sizes (Schäfer, Zheng and Anandkumar 2020).

    At step ``t`` it sets ``v = beta v + (1 - beta) xi^2`` and ``E = lr sqrt(1 - beta^t) / (sqrt(v) + eps)``.

    Args:
        game: The game.
        lr: The learning rate: a number, or one for each player.
        beta: The decay of the mean squared gradient ``v``.
        eps: Added to the square root of ``v``.
        rtol: As for ``CGD``.
        max_iter: As for ``CGD``.
        restart: As for ``CGD``.
        solver: As for ``CGD``.
        groups: As for ``CGD``.

    Examples:
        >>> info = curvgan.optim.ACGD(game, lr=1e-4).step(real, z)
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
        xi = point.field()
        rates = self.learning_rates()
        layout = (step := self._under_way()).layout
        states = [self.state.get(parameter) or {"step": 0} for parameter in layout.parameters]
        old = {index: state["square_avg"] for index, state in enumerate(states) if "square_avg" in state}
        squares = xi.square().mul_(1 - self.beta).add_(layout.join(old, point.players), alpha=self.beta)
        step.expect_finite("step", [squares])
        counts = [int(state["step"]) + 1 for state in states]
        pieces = layout.split(squares, point.players)
        moving = layout.indices(point.movers)
        self.state.update({layout.parameters[i]: {"step": counts[i], "square_avg": pieces[i]} for i in moving})
        # Counts differ once a parameter has been frozen for a while.
        parts = point.unflatten(rates).values() if len({*counts}) > 1 else [rates]
        for rate, count in zip(parts, counts, strict=False):
            rate.mul_(math.sqrt(1 - self.beta**count))
        return self._solved(point, xi, rates.div_(squares.sqrt().add_(self.eps)))
