"""Krylov solvers. Vectors stay on the device, and each iteration reads from it once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._linalg.operator import Product


class Solution(NamedTuple):
    value: Tensor
    residual: float  # |r| / |b|
    converged: bool
    iterations: int


def conjugate_gradients(
    apply: Product, b: Tensor, *, rtol: float, max_iter: int, on_step: Callable[[Tensor], object] = lambda _: None
) -> Solution:
    """Solve ``A x = b`` from zero, for a symmetric positive definite ``A``. ``apply`` must return a new tensor.

    ``on_step`` gets the multiple of the last argument of ``apply`` that was added to ``x``. With it, a caller can
    accumulate a linear function of ``x`` at no extra product.
    """
    size = norm(b)
    x = torch.zeros_like(b)
    if not 0 < size < math.inf:
        return Solution(x.add_(b), size and math.nan, size == 0, 0)
    r = b / size  # so that squares neither overflow nor underflow
    p, squared, residual, iterations = r.clone(), r.new_ones(()), 1.0, 0
    while residual > rtol and iterations < max_iter:
        image = apply(p)
        alpha = squared / (p @ image)
        x.addcmul_(p, alpha * size)
        on_step(alpha * size)
        r.addcmul_(image, alpha, value=-1)
        previous, squared = squared, r @ r
        residual, iterations = math.sqrt(float(squared)), iterations + 1
        if residual > rtol:
            torch.addcmul(r, p, squared / previous, out=p)
    return Solution(x, residual, residual <= rtol, iterations)


def gmres(apply: Product, b: Tensor, *, rtol: float, max_iter: int, restart: int) -> Solution:
    """Solve ``A x = b`` from zero, for any ``A``, with at most ``restart + 1`` vectors in the basis."""
    size = norm(b)
    x = torch.zeros_like(b)
    if not 0 < size < math.inf:
        return Solution(x.add_(b), size and math.nan, size == 0, 0)
    # On a CPU, rows that are never written are never backed by memory.
    basis = b.new_empty(min(restart, max_iter, len(b)) + 1, len(b))
    r, residual, iterations, exhausted = b / size, 1.0, 0, False
    while residual > rtol and iterations < max_iter and not exhausted:
        start = residual
        torch.div(r, start, out=basis[0])
        hessenberg, target = np.zeros((len(basis), len(basis) - 1)), np.eye(len(basis))[0] * start
        for used in range(1, min(len(basis), max_iter - iterations + 1)):
            column = _extend(basis, used, apply(basis[used - 1]))
            iterations += 1
            if not np.isfinite(column).all():
                return Solution(x.fill_(math.nan), math.nan, False, iterations)
            hessenberg[: used + 1, used - 1] = column
            weights = np.linalg.lstsq(hessenberg[: used + 1, :used], target[: used + 1], rcond=None)[0]
            left = target[: used + 1] - hessenberg[: used + 1, :used] @ weights
            residual = float(np.linalg.norm(left))
            exhausted = column[-1] <= torch.finfo(b.dtype).eps * np.linalg.norm(column)
            if residual <= rtol or exhausted:
                break
        x.addmv_(basis[:used].T, b.new_tensor(weights), alpha=size)
        r = b.new_tensor(left) @ basis[: used + 1]  # the residual, at no product
    return Solution(x, residual, residual <= rtol, iterations)


def _extend(basis: Tensor, used: int, vector: Tensor) -> np.ndarray:
    """Add the part of ``vector`` that the basis lacks, and return its coordinates."""
    known, coordinates = basis[:used], vector.new_zeros(used)
    for _ in range(2):  # classical Gram-Schmidt needs no host, and twice is as stable as the modified kind
        overlap = known @ vector
        vector = torch.addmv(vector, known.T, overlap, alpha=-1)
        coordinates += overlap
    length = vector.norm()
    torch.div(vector, length.clamp_min(torch.finfo(vector.dtype).tiny), out=basis[used])
    return torch.cat([coordinates, length[None]]).to("cpu", torch.float64).numpy()


def norm(vector: Tensor) -> float:
    """The Euclidean norm, also where its square is out of the dtype's range."""
    size = float(vector @ vector)
    if 1e-20 < size < 1e30 and vector.dtype.itemsize >= 4:
        return math.sqrt(size)
    peak = float(vector.abs().max())
    return peak * float((vector.double() / peak).norm()) if 0 < peak < math.inf else peak
