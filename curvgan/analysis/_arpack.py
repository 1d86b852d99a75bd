"""A few eigenvalues of a large operator, each as often as it occurs.

A Krylov space holds only one direction of each eigenspace, so ARPACK may miss the further copies of a repeated
eigenvalue. They are looked for in what is left of the operator once the known directions are taken out.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from curvgan._core.errors import CurvganError
from curvgan.linalg._operator import Operator

# Sorting by one of these puts the wanted eigenvalues first.
ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LM": lambda values: -abs(values),
    "SM": abs,
    "LR": lambda values: -values.real,
    "SR": lambda values: values.real,
    "LI": lambda values: -abs(values.imag),
    "SI": lambda values: abs(values.imag),
}
FOR_LANCZOS = {"LM": "LM", "SM": "SM", "LR": "LA", "SR": "SA"}
_PRODUCTS_IN_A_RESTART = 10  # With few values asked for, a restart of ARPACK takes at least about this many products.

Product = Callable[[np.ndarray], np.ndarray]
Pairs = tuple[np.ndarray, np.ndarray]  # These are eigenvalues, and a matrix with the eigenvector of each.


class NotConvergedError(CurvganError):
    """ARPACK ran out of restarts."""

    converged = np.zeros(0, np.complex128)


def require_symmetric(image: np.ndarray, transposed: np.ndarray, tolerance: float = 0.1) -> None:
    if np.linalg.norm(image - transposed) > tolerance * np.linalg.norm(image):
        raise CurvganError(
            "symmetric=True, but this operator is not symmetric. A game's Jacobian seldom is: leave it out."
        )


def by_arpack(operator: Operator, k: int, which: str, symmetric: bool, rtol: float, max_restarts: int) -> Pairs:
    """Return at least the ``k`` wanted eigenvalues, in any order and in whole conjugate pairs."""
    from scipy.sparse.linalg import ArpackError

    matrix = operator.to_scipy()
    side = matrix.shape[0]
    start = np.random.default_rng(0).standard_normal(side).astype(matrix.dtype)
    image = matrix @ start
    size = np.linalg.norm(image.astype(np.float64)) / np.linalg.norm(start)
    if size == 0:
        return np.zeros(k), np.eye(side, k)
    if symmetric and not operator.is_symmetric:
        # For a symmetric A, <v, A A v> is |A v|². This needs no transpose, which a function does not have.
        unit = image / matrix.dtype.type(size)
        require_symmetric(unit.astype(np.float64) @ image, start.astype(np.float64) @ (matrix @ unit), 0.005)
    # ARPACK's test is absolute for small eigenvalues, so it gets an operator of about unit size.
    search = _Search(matrix * matrix.dtype.type(1 / size), which, symmetric, rtol)
    try:
        values, vectors = search.first(k, start, max_restarts)
    except ArpackError as error:
        failure = NotConvergedError(
            f"ARPACK did not converge on which={which!r} ({error}). Raise rtol or max_restarts, or ask for fewer "
            "eigenvalues; the largest converge soonest."
        )
        failure.converged = size * np.asarray(getattr(error, "eigenvalues", ()), dtype=np.complex128)
        raise failure from error
    while (missed := search.missed(k, values, vectors)) is not None:
        values, vectors = search.within(_basis_of(np.hstack([vectors, missed])))
    return size * values, vectors


class _Search:
    def __init__(self, matrix: Any, which: str, symmetric: bool, rtol: float) -> None:
        self._matrix = matrix
        self._which = which
        self._symmetric = symmetric
        self._rtol = rtol
        self._generator = np.random.default_rng(1)
        self._products = 0  # This counts the products of the first run.

    def first(self, k: int, start: np.ndarray, restarts: int) -> Pairs:
        def counted(vector: np.ndarray) -> np.ndarray:
            self._products += 1
            return self._matrix @ vector

        return _with_conjugates(*self._run(counted, k, start, restarts))

    def missed(self, k: int, values: np.ndarray, vectors: np.ndarray) -> np.ndarray | None:
        """Return further directions whose eigenvalues come before the ``k``-th known one, if there are any."""
        from scipy.sparse.linalg import ArpackNoConvergence

        ranks = np.sort(ORDERS[self._which](values))
        to_beat = ranks[:k][-1] - self._rtol * abs(values).max()
        if ranks[0] >= to_beat:  # Another copy of any of them would change nothing.
            return None
        rest = _Complement(_basis_of(vectors))
        if rest.side < 4:
            return rest.widened(np.eye(rest.side, dtype=self._matrix.dtype)) if rest.side else None
        start = self._generator.standard_normal(rest.side).astype(self._matrix.dtype)
        # A copy converges as soon as its twin did. Whatever takes much longer lies further down, in a cluster.
        restarts = math.ceil(self._products / _PRODUCTS_IN_A_RESTART) + 2
        try:
            found, directions = self._run(
                lambda vector: rest.narrowed(self._matrix @ rest.widened(vector)),
                1 if self._symmetric else 2,
                start,
                restarts,
            )
        except ArpackNoConvergence as error:
            found, directions = error.eigenvalues, error.eigenvectors
        is_better = ORDERS[self._which](found) < to_beat
        return rest.widened(_basis_of(directions[:, is_better])) if is_better.any() else None

    def within(self, basis: np.ndarray) -> Pairs:
        """Return the eigenpairs in a subspace that the matrix maps to itself."""
        small = basis.T.astype(np.float64) @ (self._matrix @ basis)
        values, vectors = np.linalg.eigh((small + small.T) / 2) if self._symmetric else np.linalg.eig(small)
        return values, basis @ vectors.astype(
            np.result_type(basis, np.complex64 if vectors.dtype.kind == "c" else basis)
        )

    def _run(self, product: Product, k: int, start: np.ndarray, restarts: int) -> Pairs:
        from scipy.sparse import linalg

        operator = linalg.LinearOperator((len(start), len(start)), matvec=product, dtype=start.dtype)
        solve: Any = linalg.eigsh if self._symmetric else linalg.eigs
        which = FOR_LANCZOS[self._which] if self._symmetric else self._which
        return solve(operator, k, which=which, v0=start, tol=self._rtol, maxiter=restarts)


class _Complement:
    """Coordinates for the directions at right angles to a basis, by Householder reflections."""

    def __init__(self, basis: np.ndarray) -> None:
        self._known = basis.shape[1]
        self.side = len(basis) - self._known
        self._reflections = torch.geqrf(torch.from_numpy(basis))

    def widened(self, coordinates: np.ndarray) -> np.ndarray:
        columns = np.pad(coordinates.reshape(self.side, -1), ((self._known, 0), (0, 0)))
        return torch.ormqr(*self._reflections, torch.from_numpy(columns)).numpy()

    def narrowed(self, columns: np.ndarray) -> np.ndarray:
        return torch.ormqr(*self._reflections, torch.from_numpy(columns), transpose=True).numpy()[self._known :]


def _basis_of(vectors: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the real space that holds these vectors and their conjugates."""
    from scipy.linalg import orth

    parts = np.hstack([vectors.real, vectors.imag]) if np.iscomplexobj(vectors) else vectors
    return orth(parts, rcond=100 * float(np.finfo(parts.dtype).eps))


def _with_conjugates(values: np.ndarray, vectors: np.ndarray) -> Pairs:
    """Add the other half of a pair that ARPACK has cut in two."""
    is_alone = np.array([bool(value.imag) and value.conjugate() not in values for value in values])
    return np.hstack([values, values[is_alone].conj()]), np.hstack([vectors, vectors[:, is_alone].conj()])
