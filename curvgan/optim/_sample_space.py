"""The competitive step of a ``losses.Wager``, by one dense solve with a row for each sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._core.errors import CurvganError, first_line
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.linalg import Solution
from curvgan.losses import Wager

MAX_ENTRIES = 1 << 27  # Neither a Jacobian nor the dense system may have more entries than this.
_BLOCK = 128


def factors_of(game: Game, batch: Sequence[Any]) -> dict[str, nn.Module] | None:
    """Return each player's factor of the loss, or ``None`` unless the loss is a ``Wager`` that is small enough to solve
    densely.
    """
    wager = game.loss
    if (
        not isinstance(wager, Wager)
        or game.maximize is None
        or not batch
        or game.members.ranks(game.distributed).size > 1
    ):
        return None
    factors = {
        p: module for p in game.players for module in (wager.residual, wager.bet) if game.members.get(p) is module
    }
    if len(factors) != 2 or not all(isinstance(part, Tensor) and part.dim() for part in batch):
        return None
    rows = len(batch[0])
    sizes = [sum(p.numel() for p in game.parameters(player)) for player in factors]
    return factors if rows * max(rows, *sizes) <= MAX_ENTRIES else None


def exact_step(
    point: Linearization, factors: Mapping[str, nn.Module], y: str, batch: Sequence[Tensor], rates: Tensor
) -> Solution:
    """Compute the competitive step for the loss ``f = <d(y), r(x)>``.

    With ``K = J E J^T`` for each player, solve ``(I + K_y K_x) u = d + K_y r``. Then x descends ``E_x J_r^T u``, and y
    ascends ``E_y J_d^T (r - K_x u)``.
    """
    (x,) = set(factors) - {y}
    roots = point.split(rates.sqrt())
    xi = point.split(point.field())
    (r, J_r), (d, J_d) = (_with_jacobian(factors[player], batch) for player in (x, y))
    weight = 1 / len(r)
    for found, gradient, size in ((d @ J_r, xi[x], d.norm() * J_r.norm()), (r @ J_d, -xi[y], r.norm() * J_d.norm())):
        if (weight * found - gradient).norm() > torch.finfo(r.dtype).eps ** 0.5 * weight * size:
            raise CurvganError(_NOT_BY_ROWS.format("its gradient is not the sum of its rows' gradients"))
    J_r = J_r.mul_(roots[x])
    J_d = J_d.mul_(weight * roots[y])
    K_x = _gram(J_r)
    K_y = _gram(J_d)
    system = K_y @ K_x
    b = weight * d + K_y @ r
    system.diagonal().add_(1)
    u = torch.linalg.solve_ex(system, b).result
    step = point.join({x: roots[x] * (u @ J_r), y: roots[y] * ((K_x @ u - r) @ J_d)})
    return Solution(step, float((system @ u - b).norm() / b.norm().clamp_min(torch.finfo(b.dtype).tiny)), True, 0)


_NOT_BY_ROWS = (
    "A Wager's step is solved one sample at a time, but {}. Use modules without BatchNorm, dropout or autograd.grad "
    "(torch.func works), or pass solver='cg'."
)


def _with_jacobian(module: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    def one(parameters: dict[str, Tensor], *row: Tensor) -> Tensor:
        return torch.func.functional_call(module, parameters, tuple(part[None] for part in row)).sum()

    trainable = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    try:
        rows, values = torch.vmap(torch.func.grad_and_value(one), (None, *[0] * len(batch)))(trainable, *batch)
    except (RuntimeError, ValueError) as error:
        raise CurvganError(_NOT_BY_ROWS.format(f"that failed ({first_line(error)})")) from error
    return values, torch.cat([piece.reshape(len(values), -1) for piece in rows.values()], 1)


def _gram(J: Tensor) -> Tensor:
    """Return ``J J^T``. Only the blocks on and above the diagonal are multiplied out."""
    K = J.new_empty(len(J), len(J))
    for start in range(0, len(J), _BLOCK):
        strip = J[start : start + _BLOCK] @ J[start:].T
        K[start : start + _BLOCK, start:] = strip
        K[start:, start : start + _BLOCK] = strip.T
    return K
