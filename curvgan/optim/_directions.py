"""Each method as a pure function of a linearization. ``xi`` is the field and ``rates`` holds a step size per entry."""

from collections.abc import Callable

import torch
from torch import Tensor

from curvgan._game.linearization import Point
from curvgan._linalg.operator import Operator
from curvgan._linalg.solvers import Solution, conjugate_gradients, gmres

ALIGNMENT_BIAS = 0.1

Solver = Callable[..., Solution]


def consensus(point: Point, xi: Tensor, gamma: float) -> Tensor:
    return xi + gamma * (point.jacobian().T @ xi)


def sga(point: Point, xi: Tensor, lam: float, align: bool) -> Tensor:
    jacobian = point.jacobian(off_diagonal=not align)  # the diagonal blocks cancel, but alignment needs them
    h = jacobian.T @ xi
    adjustment = h if point.zero_sum and not align else (h - jacobian @ xi) / 2
    sign = torch.sign((xi @ h) * (adjustment @ h) / len(xi) + ALIGNMENT_BIAS) if align else 1
    return xi + lam * sign * adjustment


def look_ahead(point: Point, xi: Tensor, rates: Tensor) -> Tensor:
    return xi - point.jacobian(off_diagonal=True) @ (rates * xi)


def lola(point: Point, xi: Tensor, rates: Tensor) -> Tensor:
    if point.zero_sum:  # shaping the opponent then equals anticipating it
        return look_ahead(point, xi, 2 * rates)
    rate, shaping = point.split(rates), []
    for player in point.players:
        others = [other for other in point.players if other != player]
        terms = [point.block(other, player).T @ (rate[other] * point.grad(player, wrt=other)) for other in others]
        shaping.append(torch.stack(terms).sum(0))
    return look_ahead(point, xi, rates) - torch.cat(shaping)


def competitive(point: Point, xi: Tensor, rates: Tensor, *, rtol: float, max_iter: int, restart: int) -> Solution:
    """The step ``dz`` with ``(I + E J_o) dz = -E xi``. The system is scaled by ``S = sqrt(E)`` on both sides."""
    if point.zero_sum:
        return _competitive_zero_sum(point, xi, rates, rtol, max_iter)
    mixed, s = point.jacobian(off_diagonal=True), rates.sqrt()
    solution = gmres(
        lambda u: torch.addcmul(u, s, mixed @ (s * u)), s * xi, rtol=rtol, max_iter=max_iter, restart=restart
    )
    return solution._replace(value=solution.value.mul_(s).neg_())


def _competitive_zero_sum(point: Point, xi: Tensor, rates: Tensor, rtol: float, max_iter: int) -> Solution:
    """Eliminating y leaves ``(I + S B E_y B^T S) u = S (g_x - B E_y g_y)``, which is positive definite."""
    layout = point.layout
    x, y = sorted(point.players, key=lambda player: layout.size([player]))
    g, rate = layout.parts(xi), layout.parts(rates)
    B, C, s = point.block(x, y), point.block(y, x), rate[x].sqrt()
    step = torch.empty_like(xi)
    dx, minus_dy = layout.parts(step)[x], torch.mul(rate[y], g[y], out=layout.parts(step)[y])
    response = minus_dy

    def apply(p: Tensor) -> Tensor:
        nonlocal response
        response = (C @ (s * p)).mul_(rate[y])
        return torch.addcmul(p, s, B @ response, value=-1)

    # dy = -E_y (g_y + C dx) accumulates from the products that the iterations form anyway.
    b = (g[x] - B @ minus_dy).mul_(s)
    solution = conjugate_gradients(
        apply, b, rtol=rtol, max_iter=max_iter, on_step=lambda alpha: minus_dy.addcmul_(response, alpha, value=-1)
    )
    torch.mul(s, solution.value, out=dx)
    return solution._replace(value=step.neg_())


def follow_the_ridge(point: Point, xi: Tensor, rates: Tensor, follower: str, damping: float, solve: Solver) -> Solution:
    (leader,) = (player for player in point.players if player != follower)
    step = -rates * xi
    moves = point.split(step)
    Q: Operator = point.block(follower, follower)
    solution = solve(lambda v: torch.add(Q @ v, v, alpha=damping), point.block(follower, leader) @ moves[leader])
    moves[follower] -= solution.value
    return solution._replace(value=step)
