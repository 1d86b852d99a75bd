"""The extreme eigenvalues of a symmetric operator."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, NotFiniteError
from curvgan.linalg._operator import Map, Operator, as_product, require_vector
from curvgan.linalg._solvers import extend, norm


class Ritz(NamedTuple):
    """Estimates of eigenvalues and eigenvectors, as ``lanczos`` returns them.

    Attributes:
        values: The estimated eigenvalues, in ascending order.
        vectors: The estimated eigenvectors, as columns.
        residuals: For each value, a distance within which a true eigenvalue lies.

    Examples:
        >>> ritz = curvgan.linalg.lanczos(point.block("D", "D"), max_iter=10)
        >>> largest, uncertainty = ritz.values[-1], ritz.residuals[-1]
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor


def lanczos(A: Map, x0: Tensor | None = None, *, max_iter: int = 30) -> Ritz:
    """Estimate the eigenvalues of a symmetric operator by Lanczos's method. The outermost ones converge first.

    Args:
        A: An ``Operator``, a matrix, or a function of a vector.
        x0: The starting vector. The default is a fixed random one. It is required if ``A`` is a function.
        max_iter: The number of products. As many vectors are kept in memory.

    Returns:
        The estimates, with a bound on each one's error.

    Examples:
        >>> curvgan.linalg.lanczos(torch.diag(torch.tensor([1.0, 2.0, 3.0]))).values.round()
        tensor([1., 2., 3.])
    """
    if x0 is None:
        if not isinstance(A, Operator | Tensor):
            raise CurvganError("A function does not tell its size. Pass a starting vector x0.")
        x0 = torch.randn(A.shape[0], generator=torch.Generator().manual_seed(0), device="cpu").to(A.device, A.dtype)
    require_vector(x0, "x0")
    if not isinstance(max_iter, int) or max_iter < 1 or not 0 < norm(x0) < np.inf:
        raise CurvganError("lanczos needs a positive integer for max_iter, and a finite x0 that is not zero.")
    apply = as_product(A, x0, "A")
    steps = min(max_iter, len(x0))
    basis = x0.new_empty(steps + 1, len(x0))
    projected = np.zeros((steps + 1, steps))
    basis[0] = x0.detach() / norm(x0)
    with torch.autocast(x0.device.type, enabled=False):
        for used in range(1, steps + 1):
            projected[: used + 1, used - 1] = extend(basis, used, apply(basis[used - 1]))
            column = projected[: used + 1, used - 1]
            if not np.isfinite(column).all():
                raise NotFiniteError("A product with A is not finite. Look for NaN or infinity in what it is made of.")
            if column[-1] <= 10 * torch.finfo(x0.dtype).eps * abs(projected).max():
                break
        square = projected[:used, :used]
        if np.linalg.norm(square - square.T) > 0.1 * np.linalg.norm(square):
            raise CurvganError("lanczos needs a symmetric operator. For a game's Jacobian use analysis.eigenvalues.")
        values, weights = np.linalg.eigh((square + square.T) / 2)
        misfit = projected[: used + 1, :used] @ weights - np.vstack([weights * values, np.zeros(used)])
        vectors = basis[:used].T @ x0.new_tensor(weights)
    return Ritz(x0.new_tensor(values), vectors, x0.new_tensor(np.linalg.norm(misfit, axis=0)))
