"""Eigenvalues, and the step sizes that they allow."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan.analysis._arpack import FOR_LANCZOS, ORDERS, NotConvergedError, by_arpack, require_symmetric
from curvgan.linalg._operator import Map, Operator, as_operator

DENSE_SIDE = 300  # Up to this size, the whole spectrum costs about as many products as a part of it.
MAX_PARTIAL = 1000

_EDGE_RTOL = 1e-3
_EDGE_RESTARTS = 15


def average(operators: Iterable[Operator]) -> Operator:
    """Average operators from several batches. Their points must all stay open while the result is used.

    Args:
        operators: Operators of one shape, dtype and device.

    Returns:
        Their mean, as an operator.

    Examples:
        >>> with game.linearize(real[:32], z[:32]) as a, game.linearize(real[32:], z[32:]) as b:
        ...     mean = curvgan.analysis.average([a.jacobian(), b.jacobian()])
        ...     product = mean @ a.field()
    """
    terms = list(operators)
    if not terms or any(not isinstance(term, Operator) or repr(term) != repr(terms[0]) for term in terms):
        raise CurvganError("average() needs one or more operators of one shape, dtype and device.")

    def mean(of: Sequence[Operator]) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda vector: sum((term @ vector for term in of[1:]), of[0] @ vector) / len(of)

    first = terms[0]
    return Operator(
        mean(terms),
        mean([term.T for term in terms]),
        shape=first.shape,
        dtype=first.dtype,
        device=first.device,
        is_symmetric=all(term.is_symmetric for term in terms),
        parameters=first.parameters,
    )


class Eigenpairs(NamedTuple):
    """Eigenvalues with their eigenvectors, as ``eigenvalues(..., vectors=True)`` returns them.

    Attributes:
        values: The eigenvalues, as a complex array.
        vectors: A tensor whose column ``i`` has length 1 and belongs to ``values[i]``. It is real for a symmetric
            operator.

    Examples:
        >>> values, vectors = curvgan.analysis.eigenvalues(point.block("D", "D"), k=2, vectors=True)
    """

    values: np.ndarray
    vectors: Tensor


@overload
def eigenvalues(
    operator: Map,
    *,
    k: int = ...,
    which: str = ...,
    symmetric: bool = ...,
    rtol: float | None = ...,
    max_restarts: int = ...,
    vectors: Literal[False] = ...,
    like: Tensor | None = ...,
) -> np.ndarray: ...


@overload
def eigenvalues(
    operator: Map,
    *,
    k: int = ...,
    which: str = ...,
    symmetric: bool = ...,
    rtol: float | None = ...,
    max_restarts: int = ...,
    vectors: Literal[True],
    like: Tensor | None = ...,
) -> Eigenpairs: ...


def eigenvalues(
    operator: Map,
    *,
    k: int = 6,
    which: str = "LM",
    symmetric: bool = False,
    rtol: float | None = None,
    max_restarts: int = 100,
    vectors: bool = False,
    like: Tensor | None = None,
) -> np.ndarray | Eigenpairs:
    """Compute some eigenvalues of an operator from its products alone.

    Args:
        operator: A square operator, such as ``point.jacobian()``, a matrix, or a function of a vector.
        k: The number of eigenvalues. A repeated one counts as often as it occurs. If the last is half of a conjugate
            pair, the other half comes too. An operator that has fewer returns them all.
        which: ``L`` or ``S`` for the largest or the smallest, followed by ``M``, ``R`` or ``I`` for the magnitude, the
            real part or the size of the imaginary part.
        symmetric: Use Lanczos's method instead of Arnoldi's. For a Hessian that happens automatically.
        rtol: ARPACK's accuracy. The default is 1e-4 in float32 and 1e-10 in float64.
        max_restarts: ARPACK's iteration limit.
        vectors: Also return the eigenvectors.
        like: For a function, a flat vector with the size, dtype and device of its argument.

    Returns:
        A complex array, sorted as ``which`` asks. With ``vectors``, the pair ``(values, vectors)``.

    Examples:
        >>> curvgan.analysis.eigenvalues(point.block("D", "D"), k=4).shape
        (4,)
        >>> curvgan.analysis.eigenvalues(lambda v: 2 * v, k=1, like=torch.zeros(3))
        array([2.+0.j])
    """
    operator = as_operator(operator, like)
    side = side_of(operator)
    if not isinstance(k, int) or k < 1:
        raise CurvganError(f"k must be an integer, 1 or more, not {k!r}.")
    if rtol is not None and not 0 <= rtol < 1:
        raise CurvganError(f"rtol must be from 0 up to 1, not {rtol!r}.")
    allowed = FOR_LANCZOS if symmetric else ORDERS
    if which not in allowed:
        raise CurvganError(f"Unknown which={which!r}. Choose one of {', '.join(allowed)}.")
    symmetric = symmetric or (operator.is_symmetric and which in FOR_LANCZOS)
    if side <= DENSE_SIDE or k >= side - 1:
        matrix = operator.to_dense().cpu().double().numpy()
        if symmetric:
            require_symmetric(matrix, matrix.T)
        solvers: Any = (np.linalg.eigh, np.linalg.eigvalsh) if symmetric else (np.linalg.eig, np.linalg.eigvals)
        found = solvers[0 if vectors else 1](matrix)
    elif k > MAX_PARTIAL:
        raise CurvganError(f"k is {k:,}, and the limit for an operator of this size is {MAX_PARTIAL:,}. Lower it.")
    else:
        pairs = by_arpack(operator, k, which, symmetric, rtol or rounding(operator.dtype) * 10, max_restarts)
        found = pairs if vectors else pairs[0]
    values = np.asarray(found[0] if vectors else found, dtype=np.complex128)
    wanted = _order_of(values, which)
    is_cut = k < len(wanted) and values[wanted[k - 1]].imag > rounding(operator.dtype) * abs(values[wanted[k - 1]])
    wanted = wanted[: k + is_cut]
    if not vectors:
        return values[wanted]
    dtype = operator.dtype if symmetric else torch.promote_types(operator.dtype, torch.complex64)
    return Eigenpairs(values[wanted], torch.from_numpy(found[1][:, wanted]).to(operator.device, dtype))


def side_of(operator: object) -> int:
    if not isinstance(operator, Operator) or operator.shape[0] != operator.shape[1]:
        raise CurvganError(f"This needs a square operator, such as point.jacobian() or a Hessian, not {operator!r}.")
    return operator.shape[0]


def rounding(dtype: torch.dtype) -> float:
    """Below this share of the largest eigenvalue, a number counts as zero."""
    return 1e-11 if dtype == torch.float64 else 1e-5


@dataclass(frozen=True)
class StepSize:
    """The largest step size at which simultaneous gradient descent is locally stable.

    Attributes:
        value: The limit. It is 0 if no step size is stable.
        exact: Whether all eigenvalues were used. If not, ``value`` is an upper bound.

    Examples:
        >>> limit = curvgan.analysis.stable_step_size(point.jacobian()).value
    """

    value: float
    exact: bool

    def __str__(self) -> str:
        if self.value == 0:
            return "none: an eigenvalue has no positive real part, so every step size is unstable"
        return (
            f"{self.value:.3g}"
            if self.exact
            else f"at most {self.value:.3g} (an upper bound, from part of the spectrum)"
        )


def stable_step_size(jacobian: Operator, *, k: int = 6, rtol: float | None = None) -> StepSize:
    """Compute ``min 2 Re(l) / |l|^2`` over the Jacobian's eigenvalues ``l``, below which simultaneous descent is
    stable.

    With up to 300 parameters, all eigenvalues are used. With more, it uses the ``k`` largest, and those with the
    smallest real part and the largest imaginary part if they converge.

    Args:
        jacobian: The game's Jacobian, from ``point.jacobian()``.
        k: The number of largest eigenvalues to use.
        rtol: As for ``eigenvalues``.

    Returns:
        The limit, and whether it is exact.

    Examples:
        >>> limit = curvgan.analysis.stable_step_size(point.jacobian())
    """
    return step_size_from(np.concatenate(list(edges(jacobian, k=k, rtol=rtol).values())), jacobian)


def edges(jacobian: Operator, *, k: int, rtol: float | None) -> dict[str, np.ndarray]:
    """Return the outermost eigenvalues, keyed by ``which``. For a small operator, ``LM`` holds all eigenvalues."""
    side = side_of(jacobian)
    if side <= DENSE_SIDE:
        return {"LM": eigenvalues(jacobian, k=side)}
    found = {"LM": eigenvalues(jacobian, k=k, rtol=rtol)}
    for which in ("SR", "LI"):
        # Only the outermost pair matters. If it lies inside a cluster it may not converge, but it is then near zero.
        try:
            found[which] = eigenvalues(jacobian, k=2, which=which, rtol=rtol or _EDGE_RTOL, max_restarts=_EDGE_RESTARTS)
        except NotConvergedError as error:
            found[which] = ordered(error.converged, which)
    return found


def ordered(values: np.ndarray, which: str) -> np.ndarray:
    return values[_order_of(values, which)]


def _order_of(values: np.ndarray, which: str) -> np.ndarray:
    """Return the order in which ``which`` wants these values. Each is followed by its conjugate, if it has one."""
    # The copies of a repeated value are numbered, so that each stays with one copy of its conjugate.
    seen: Counter[complex] = Counter()
    copies = []
    for value in values.tolist():
        copies.append(seen[value])
        seen[value] += 1
    return np.lexsort((-values.imag, np.array(copies), -values.real, -abs(values.imag), ORDERS[which](values)))


def step_size_from(values: np.ndarray, jacobian: Operator) -> StepSize:
    zero = rounding(jacobian.dtype) * abs(values).max()
    moving = values[abs(values) > zero]  # Nothing moves along the other eigenvectors, at any step size.
    limit = min((2 * value.real / abs(value) ** 2 if value.real > zero else 0.0 for value in moving), default=math.inf)
    return StepSize(float(limit), exact=jacobian.shape[0] <= DENSE_SIDE or limit == 0)
