"""Krylov solvers. Vectors stay on the device, and an iteration reads from it at most once."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, warn
from curvgan._torch.private.modes import in_trace
from curvgan.linalg._operator import (
    Map,
    Operator,
    Product,
    as_product,
    linear_in,
    needs_a_graph,
    require_like,
    require_vector,
)

_SHORT = 1 << 16  # Up to this many entries, one operator in float64 is quicker than several in float32.
_BASIS_ENTRIES = 1 << 26


class Solution(NamedTuple):
    """The result of a linear solve.

    Attributes:
        value: The solution ``x``.
        residual: ``|b - A x| / |b|``.
        converged: Whether the residual reached ``rtol``.
        iterations: The number of iterations.

    Examples:
        >>> curvgan.linalg.cg(2 * torch.eye(3), torch.ones(3)).converged
        True
    """

    value: Tensor
    residual: float
    converged: bool
    iterations: int


def cg(
    A: Map,
    b: Tensor,
    *,
    x0: Tensor | None = None,
    preconditioner: Map | None = None,
    rtol: float = 1e-5,
    max_iter: int | None = None,
) -> Solution:
    """Solve ``A x = b`` by conjugate gradients, for a symmetric positive definite ``A``.

    Args:
        A: An ``Operator``, a matrix, or a function of a vector.
        b: A flat vector.
        x0: The starting guess. The default is zero.
        preconditioner: Applies a symmetric positive definite approximation of the inverse of ``A``.
        rtol: Stop once ``|b - A x| <= rtol |b|``. One more product confirms that, since the recurrence drifts with
            rounding.
        max_iter: The iteration limit. The default is ten times the size.

    Returns:
        The solution, and whether it converged.

    Examples:
        >>> B = point.block("G", "D")
        >>> x = curvgan.linalg.cg(curvgan.linalg.identity(B) + 0.01 * (B @ B.T), point.grad("G")).value
    """
    method = partial(conjugate_gradients, patience=1 if getattr(b, "is_cpu", True) else 4)
    return _solved(method, A, A, b, x0, preconditioner, rtol, max_iter)


def minres(
    A: Map,
    b: Tensor,
    *,
    x0: Tensor | None = None,
    preconditioner: Map | None = None,
    rtol: float = 1e-5,
    max_iter: int | None = None,
) -> Solution:
    """Solve ``A x = b`` by MINRES (Paige and Saunders 1975), for a symmetric ``A`` that may be indefinite.

    Args:
        A: An ``Operator``, a matrix, or a function of a vector.
        b: A flat vector.
        x0: As for ``cg``.
        preconditioner: As for ``cg``.
        rtol: As for ``cg``.
        max_iter: As for ``cg``.

    Returns:
        The solution, and whether it converged.

    Examples:
        >>> curvgan.linalg.minres(torch.diag(torch.tensor([2.0, -4.0])), torch.ones(2)).value
        tensor([ 0.5000, -0.2500])
    """
    return _solved(_minimal_residuals, A, A, b, x0, preconditioner, rtol, max_iter)


def gmres(
    A: Map,
    b: Tensor,
    *,
    x0: Tensor | None = None,
    preconditioner: Map | None = None,
    rtol: float = 1e-5,
    max_iter: int | None = None,
    restart: int | None = None,
) -> Solution:
    """Solve ``A x = b`` by restarted GMRES, for any square ``A``.

    Args:
        A: An ``Operator``, a matrix, or a function of a vector.
        b: A flat vector.
        x0: As for ``cg``.
        preconditioner: Applies any approximation of the inverse of ``A``.
        rtol: As for ``cg``.
        max_iter: As for ``cg``.
        restart: The number of basis vectors to keep. The default is from 20 to 200, and smaller for longer vectors.

    Returns:
        The solution, and whether it converged.

    Examples:
        >>> J = point.jacobian()
        >>> x = curvgan.linalg.gmres(curvgan.linalg.identity(J) + 0.01 * J, point.field()).value
    """
    _require_count("restart", restart)
    transposed = A.T if isinstance(A, Operator) or (isinstance(A, Tensor) and A.dim() == 2) else None
    return _solved(partial(restarted_gmres, restart=restart), A, transposed, b, x0, preconditioner, rtol, max_iter)


def _solved(
    method: Callable[..., Solution],
    A: Map,
    transposed: Map | None,
    b: Tensor,
    x0: Tensor | None,
    M: Map | None,
    rtol: float,
    limit: int | None,
) -> Solution:
    """Solve a system. If ``b`` has a graph, its gradient is the solution of the ``transposed`` system."""

    def pulled_back(gradient: Tensor) -> Tensor:
        if transposed is None:
            raise CurvganError("The gradient of this solve needs the transpose of A. Give A as an Operator.")
        adjoint = _solved(method, transposed, A, gradient.contiguous(), None, M, rtol, limit)
        if not adjoint.converged:
            warn(f"The solve for a gradient stopped at residual {adjoint.residual:.1e}. Raise max_iter or rtol.")
        return adjoint.value

    solution = _confirmed(method, A, b, x0, M, rtol, limit)
    return solution._replace(value=linear_in(b, solution.value, pulled_back)) if needs_a_graph(b) else solution


def _confirmed(
    method: Callable[..., Solution], A: Map, b: Tensor, x0: Tensor | None, M: Map | None, rtol: float, limit: int | None
) -> Solution:
    """Run ``method``, compute the true residual, and run it again on that residual for as long as this helps."""
    require_vector(b, "b")
    if not (isinstance(rtol, int | float) and 0 <= rtol < math.inf):
        raise CurvganError(f"rtol must be a finite number, zero or more, not {rtol!r}.")
    _require_count("max_iter", limit)
    apply = as_product(A, b, "A")
    b = b.detach()
    limit = 10 * len(b) if limit is None else limit
    options = {} if M is None else {"precondition": as_product(M, b, "The preconditioner")}
    if x0 is not None:
        require_like(x0, "x0", b.dtype, b.device)
        if x0.shape != b.shape:
            raise CurvganError(f"x0 has shape {tuple(x0.shape)}, but b has {tuple(b.shape)}. Give both one shape.")
    with torch.autocast(b.device.type, enabled=False):
        size = norm(b)
        if not 0 < size < math.inf:
            return _trivial(b, size)
        x, r = (torch.zeros_like(b), b) if x0 is None else (x0.detach().clone(), b - apply(x0.detach()))
        residual = 1.0 if x0 is None else norm(r) / size
        iterations = 0
        while residual > rtol and iterations < limit:
            part = method(apply, r, rtol=rtol / residual, max_iter=limit - iterations, **options)
            x = x + part.value
            iterations = iterations + part.iterations
            before = residual
            residual = norm(r := b - apply(x)) / size
            if not residual < 0.9 * before:
                break
    return Solution(x, residual, residual <= rtol, iterations)


def _require_count(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= (name == "restart")):
        raise CurvganError(f"{name} must be a positive integer or None, not {value!r}.")


def _trivial(b: Tensor, size: float) -> Solution:
    """Return the solution for a right-hand side that is zero or not finite."""
    return Solution(b.clone(), size and math.nan, size == 0, 0)


class Conjugate(NamedTuple):
    """The state of conjugate gradients between iterations.

    ``r`` and ``p`` are scaled by ``1 / size``, so that no square overflows.
    """

    x: Tensor
    r: Tensor
    p: Tensor
    rho: Tensor
    size: Tensor

    @classmethod
    def at_zero(cls, b: Tensor) -> "Conjugate":
        size = length(b)
        return cls(torch.zeros_like(b), b / torch.where(size == 0, 1, size), torch.zeros_like(b), b.new_zeros(()), size)

    def advanced(self, apply: Product, precondition: Product | None = None) -> tuple["Conjugate", Tensor, Tensor]:
        """Return the next state, the multiple of ``p`` that was added to ``x``, and ``|r|^2``, which is negated if
        ``A`` is singular along ``p``.
        """
        z = self.r if precondition is None else precondition(self.r)
        rho = self.r @ z
        p = torch.addcmul(z, self.p, torch.where(self.rho == 0, 0, rho / self.rho))
        image = apply(p)
        alpha = torch.where((curvature := p @ image) == 0, 0, rho / curvature)
        r = torch.addcmul(self.r, image, alpha, value=-1)
        step = alpha * self.size
        signed = torch.where(alpha == 0, -(squared := r @ r), squared)
        return Conjugate(torch.addcmul(self.x, p, step), r, p, rho, self.size), step, signed


def conjugate_gradients(
    apply: Product, b: Tensor, *, rtol: float, max_iter: int, precondition: Product | None = None, patience: int = 4
) -> Solution:
    """Run conjugate gradients from zero. The residual is the recurrence's, and is not confirmed by a product."""
    state = Conjugate.at_zero(b)

    def advance() -> Tensor:
        nonlocal state
        state, _, signed = state.advanced(apply, precondition)
        return signed

    outcome = iterate(advance, rtol=rtol, max_iter=max_iter, patience=patience)
    return Solution(state.x, *outcome)


def iterate(advance: Callable[[], Tensor], *, rtol: float, max_iter: int, patience: int = 4) -> tuple[float, bool, int]:
    """Iterate, and return the residual, whether it converged, and the number of iterations.

    ``advance`` returns the signed ``|r|^2``. Reading it waits for the device, so up to ``patience`` iterations pass
    between reads.
    """
    residual = 1.0
    iterations = 0
    due = 1
    while iterations < max_iter:
        signed = advance()
        iterations += 1
        if iterations in (due, max_iter):
            residual = math.sqrt(abs(value := float(signed)))
            if not (value > 0 and residual > rtol):
                break
            due += _safely_ahead(residual, rtol, iterations, patience)
    return residual, residual <= rtol, iterations


def _safely_ahead(residual: float, rtol: float, iterations: int, patience: int) -> int:
    """Return how many iterations may pass before the next read: half of those that remain at the rate so far, but no
    more than have been done.
    """
    remaining = math.inf if residual >= 1 or not rtol else iterations * math.log(rtol / residual) / math.log(residual)
    return int(max(min(remaining / 2, iterations, patience), 1))


def _minimal_residuals(
    apply: Product, b: Tensor, *, rtol: float, max_iter: int, precondition: Product = lambda v: v
) -> Solution:
    """Run MINRES from zero.

    ``v`` are the Lanczos vectors, and one Givens rotation ``(c, s)`` in each step makes their matrix triangular.
    """
    size = norm(b)
    eps = torch.finfo(b.dtype).eps
    x = torch.zeros_like(b)
    r = b / size
    q = b / size
    z = precondition(q)
    left = math.sqrt(max(float(q @ z), 0.0))
    beta = left
    older = torch.zeros_like(b)
    earlier = older
    w = older
    c = 1.0
    s = 0.0
    c_before = 1.0
    s_before = 0.0
    coupling = 0.0
    largest = 0.0
    residual = 1.0
    iterations = 0
    while residual > rtol and iterations < max_iter and beta > eps * largest:
        v = z / beta
        q = q / beta
        image = apply(v) - coupling * earlier
        diagonal = v @ image
        earlier = q
        q = image - diagonal * q
        z = precondition(q)
        alpha, squared, rr, rq, qq = torch.stack([diagonal, q @ z, r @ r, r @ q, q @ q]).tolist()
        beta = math.sqrt(max(squared, 0.0))
        iterations += 1
        far = s_before * coupling
        near = c * c_before * coupling + s * alpha
        pivot = c * alpha - s * c_before * coupling
        gamma = math.hypot(pivot, beta)
        largest = max(largest, abs(alpha), beta)
        if not math.isfinite(gamma):
            return Solution(x.fill_(math.nan), math.nan, False, iterations)
        if gamma <= 10 * eps * largest:  # A is singular, and the rest of b lies outside its range.
            break
        c_before = c
        s_before = s
        c = pivot / gamma
        s = beta / gamma
        coupling = beta
        newest = (v - near * w - far * older) / gamma
        older = w
        w = newest
        x.add_(w, alpha=c * left)
        along = -c * left / gamma
        left = -s * left
        r = r.mul_(s * s).add_(q, alpha=along)
        residual = math.sqrt(max(s**4 * rr + 2 * s * s * along * rq + along**2 * qq, 0.0))
    return Solution(x.mul_(size), residual, residual <= rtol, iterations)


def restarted_gmres(
    apply: Product, b: Tensor, *, rtol: float, max_iter: int, restart: int | None, precondition: Product = lambda v: v
) -> Solution:
    """Run GMRES from zero, without confirming the residual.

    It preconditions from the right, so the residual is that of the original system.
    """
    size = norm(b)
    if not 0 < size < math.inf:
        return _trivial(b, size)
    x = torch.zeros_like(b)
    restart = restart or min(max(_BASIS_ENTRIES // len(b), 20), 200)
    # On a CPU, rows that are never written are never backed by memory.
    basis = b.new_empty(min(restart, max_iter, len(b)) + 1, len(b))
    r = b / size
    residual = 1.0
    iterations = 0
    exhausted = False
    while residual > rtol and iterations < max_iter and not exhausted:
        start = residual
        torch.div(r, start, out=basis[0])
        hessenberg = np.zeros((len(basis), len(basis) - 1))
        target = np.eye(len(basis))[0] * start
        for used in range(1, min(len(basis), max_iter - iterations + 1)):
            column = extend(basis, used, apply(precondition(basis[used - 1])))
            iterations += 1
            if not np.isfinite(column).all():
                return Solution(x.fill_(math.nan), math.nan, False, iterations)
            hessenberg[: used + 1, used - 1] = column
            exhausted = column[-1] <= torch.finfo(b.dtype).eps * np.linalg.norm(column)
            # If A is singular, the last direction is only float32 rounding error, and must get no weight.
            cutoff = 4 * torch.finfo(torch.float32).eps if exhausted and b.dtype == torch.float32 else None
            weights = np.linalg.lstsq(hessenberg[: used + 1, :used], target[: used + 1], rcond=cutoff)[0]
            left = target[: used + 1] - hessenberg[: used + 1, :used] @ weights
            residual = float(np.linalg.norm(left))
            if residual <= rtol or exhausted:
                break
        x.addmv_(basis[:used].T, b.new_tensor(weights), alpha=size)
        r = b.new_tensor(left) @ basis[: used + 1]  # This gives the residual without another product.
    return Solution(precondition(x), residual, residual <= rtol, iterations)


def extend(basis: Tensor, used: int, vector: Tensor) -> np.ndarray:
    """Add the part of ``vector`` that the basis lacks, and return its coordinates."""
    known = basis[:used]
    coordinates = vector.new_zeros(used)
    # Classical Gram-Schmidt never waits for the device, and done twice it is as stable as the modified kind.
    for _ in range(2):
        overlap = known @ vector
        vector = torch.addmv(vector, known.T, overlap, alpha=-1)
        coordinates += overlap
    remaining = length(vector)
    torch.div(vector, remaining.clamp_min(torch.finfo(vector.dtype).tiny), out=basis[used])
    return torch.cat([coordinates, remaining[None].to(vector.dtype)]).cpu().double().numpy()


def length(vector: Tensor) -> Tensor:
    """The Euclidean norm, left on the device, and right also where its square is out of the dtype's range."""
    if vector.dtype == torch.float32 and vector.is_cpu and in_trace():  # In a trace, this compiles to one fused loop.
        return vector.double().square().sum().sqrt().float()
    if vector.dtype == torch.float32 and vector.is_cpu and vector.numel() <= _SHORT:
        return torch.linalg.vector_norm(vector, dtype=torch.float64).float()
    wide = vector.to(torch.promote_types(vector.dtype, torch.float32))
    low, high = wide.aminmax()
    peak = torch.maximum(-low, high).clamp_min(torch.finfo(wide.dtype).tiny)
    return (wide / peak).square_().sum().sqrt() * peak


def norm(vector: Tensor) -> float:
    return float(length(vector))
