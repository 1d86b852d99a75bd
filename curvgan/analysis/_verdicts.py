"""Second-order tests of a point. Each takes one open point, or several whose batches are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._game.linearization import Linearization
from curvgan._game.players import require_player
from curvgan.analysis._arpack import NotConvergedError
from curvgan.analysis._spectrum import DENSE_SIDE, average, eigenvalues, rounding
from curvgan.linalg._operator import Operator
from curvgan.linalg._solvers import conjugate_gradients, norm

Points = Linearization | Sequence[Linearization]
_SOLVE_LIMIT = 1000


@dataclass(frozen=True)
class Verdict:
    """The outcome of a test of stability. It has three values, so using it as a ``bool`` raises.

    Attributes:
        answer: ``"yes"``, ``"no"`` or ``"undetermined"``.
        reason: The measurement that decided it.

    Examples:
        >>> curvgan.analysis.is_local_nash(point).answer
        'no'
    """

    answer: Literal["yes", "no", "undetermined"]
    reason: str

    def __str__(self) -> str:
        return f"{self.answer}: {self.reason}"

    def __bool__(self) -> bool:
        raise CurvganError("A verdict has three values. Compare its .answer with 'yes', 'no' or 'undetermined'.")


def is_local_nash(point: Points, *, gradient_tol: float = 1e-5) -> Verdict:
    """Test whether the field vanishes and every player's own Hessian is positive definite.

    Args:
        point: A point from ``game.linearize``, or a list of points whose batches are averaged.
        gradient_tol: The field counts as zero if its norm is at most this.

    Returns:
        The answer and its reason.

    Examples:
        >>> verdict = curvgan.analysis.is_local_nash(point)
    """
    points = listed(point)
    require_tolerance(gradient_tol)
    moving = _if_moving(points, gradient_tol)
    if moving is not None:
        return moving
    verdicts = [_definite(_block(points, p, p), f"the Hessian of {p!r}") for p in points[0].players]
    doubts = sorted((verdict for verdict in verdicts if verdict.answer != "yes"), key=lambda verdict: verdict.answer)
    return doubts[0] if doubts else Verdict("yes", "the field vanishes and every player's Hessian is positive definite")


def is_local_minimax(point: Points, *, follower: str | None = None, gradient_tol: float = 1e-5) -> Verdict:
    """Test whether a point of a zero-sum game is a strict local minimax point.

    The field must vanish, and both ``Q`` and ``P - B Q^-1 C`` must be positive definite. Here ``P`` and ``Q`` are the
    leader's and the follower's own Hessians, and ``B`` and ``C`` are the mixed blocks.

    Args:
        point: A point from ``game.linearize``, or a list of points whose batches are averaged.
        follower: The inner player. The default is the second player.
        gradient_tol: The field counts as zero if its norm is at most this.

    Returns:
        The answer and its reason.

    Examples:
        >>> verdict = curvgan.analysis.is_local_minimax(point, follower="D")
    """
    points = listed(point)
    first = points[0]
    y = first.players[1] if follower is None else require_player(first.players, follower)
    require_tolerance(gradient_tol)
    if not first.zero_sum:
        return Verdict("undetermined", "minimax points are defined for zero-sum games")
    moving = _if_moving(points, gradient_tol)
    if moving is not None:
        return moving
    (x,) = (player for player in first.players if player != y)
    P, B, C, Q = (_block(points, row, column) for row in (x, y) for column in (x, y))
    inner = _definite(Q, f"the Hessian of the follower {y!r}")
    if inner.answer != "yes":
        return inner

    def along_the_ridge(v: Tensor) -> Tensor:
        solution = conjugate_gradients(Q, C @ v, rtol=rounding(Q.dtype) / 10, max_iter=_SOLVE_LIMIT)
        if not solution.converged:
            raise NotConvergedError
        return P @ v - B @ solution.value

    schur = Operator(along_the_ridge, along_the_ridge, shape=P.shape, dtype=P.dtype, device=P.device)
    # The two terms may cancel, so their own size sets what counts as zero.
    outer = _definite(schur, f"the Hessian of {x!r} along the ridge", _size(P))
    return outer if outer.answer != "yes" else Verdict("yes", f"{y!r} is at a minimum, and so is {x!r} along the ridge")


def require_tolerance(tolerance: object) -> None:
    if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise CurvganError(f"gradient_tol must be a number, zero or more, not {tolerance!r}.")


def listed(point: Points) -> Sequence[Linearization]:
    points = [point] if isinstance(point, Linearization) else point
    if not isinstance(points, Sequence) or not points or not all(isinstance(p, Linearization) for p in points):
        raise CurvganError("Pass a point from game.linearize(), or a list of them.")
    return points


def _block(points: Sequence[Linearization], row: str, column: str) -> Operator:
    return average(point.block(row, column) for point in points)


def _if_moving(points: Sequence[Linearization], tolerance: float) -> Verdict | None:
    size = norm(torch.stack([point.field() for point in points]).mean(0))
    return Verdict("no", f"the field has norm {size:.3g}, above {tolerance:g}") if size > tolerance else None


def _size(operator: Operator) -> float:
    return float(abs(eigenvalues(operator, k=1, symmetric=True, rtol=1e-2)[0]))


def _definite(operator: Operator, name: str, scale: float = 0.0) -> Verdict:
    try:
        if operator.shape[0] <= DENSE_SIDE:
            values = torch.linalg.eigvalsh(operator.to_dense().cpu().double())
            least = float(values[0])
            largest = float(values.abs().max())
        else:
            # A Krylov method started in the operator's range would miss a null space, so the spectrum is shifted.
            largest = _size(operator)

            def flipped(v: Tensor) -> Tensor:
                return 2 * largest * v - operator @ v

            shifted = Operator(flipped, flipped, shape=operator.shape, dtype=operator.dtype, device=operator.device)
            least = 2 * largest - float(eigenvalues(shifted, k=1, symmetric=True)[0].real)
    except NotConvergedError:
        return Verdict("undetermined", f"the smallest eigenvalue of {name} did not converge")
    zero = 100 * rounding(operator.dtype) * max(largest, scale)
    if abs(least) <= zero:
        return Verdict("undetermined", f"{name} is singular")
    return Verdict("yes" if least > 0 else "no", f"the smallest eigenvalue of {name} is {least:.3g}")
