"""Norms, deviations and distances that stay differentiable where they are zero.

A dead unit or a repeated sample makes one exactly zero on a whole neighbourhood, and stock formulas then multiply
zero by infinity. An epsilon goes under the root at exact zeros only, so every other value is unchanged.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGEST_DIRECT_DISTANCES = 2**26


def _root(total: Tensor, order: float = 2) -> Tensor:
    wide = _widened(total)
    # As small as still leaves the third derivative finite.
    epsilon = 1e-100 if wide.dtype == torch.float64 else 1e-12
    wide = wide + (wide == 0).to(wide.dtype) * epsilon
    return (torch.sqrt(wide) if order == 2 else torch.pow(wide, 1 / order)).to(total.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _sqrt(input: Tensor) -> Any:
    return _root(input) if input.is_floating_point() else NotImplemented


def _pow(input: Any, exponent: Any) -> Any:
    return _sqrt(input) if isinstance(exponent, float) and exponent == 0.5 else NotImplemented


def vector_norm(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if input.is_complex() or not 2 <= ord < math.inf:
        return torch.linalg.vector_norm(input, ord, dim, keepdim, dtype=dtype)
    x = _widened(input.to(dtype or input.dtype))
    powers = x.square() if ord == 2 else x.abs().pow(ord)
    return _root(powers.sum(dim, keepdim), ord).to(dtype or input.dtype)


def _norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return (
        NotImplemented if p == "nuc" else vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)
    )


def _linalg_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    if (ord is None and (dim is None or axes <= 2)) or (ord == "fro" and axes == 2):
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    is_vector_norm = axes == 1 and not isinstance(ord, str)
    return vector_norm(input, ord, dim, keepdim, dtype=dtype) if is_vector_norm else NotImplemented


def _matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _linalg_norm(input, ord, dim, keepdim, dtype=dtype)


def _std(*args: Any, **kwargs: Any) -> Tensor:
    return _root(torch.var(*args, **kwargs))


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(*args, **kwargs)
    return _root(variance), mean


def _clamped_norm(x: Tensor, order: float, dim: Any, least: float) -> Tensor:
    norm = vector_norm(x, order, dim, True)
    return torch.where(torch.linalg.vector_norm(x.detach(), order, dim, True) < least, least, norm)


def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return input / _clamped_norm(input, p, dim, eps)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = (x / _clamped_norm(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (x1 * x2).sum(dim)


def _dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


def _hypot(input: Tensor, other: Tensor) -> Tensor:
    return _root(input.square() + other.square())


def _pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    if min(x1.dim(), x2.dim()) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        return NotImplemented
    if p == 2 and x1.numel() * x2.shape[-2] > _LARGEST_DIRECT_DISTANCES and not compute_mode.startswith("donot"):
        lengths = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
        return _root((lengths - 2 * x1 @ x2.mT).clamp_min(0))
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _pdist(input: Tensor, p: float = 2.0) -> Any:
    if input.dim() != 2:
        return NotImplemented
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return vector_norm(input[first] - input[second], p, -1)


RULES: dict[Any, Any] = {
    **dict.fromkeys([torch.sqrt, Tensor.sqrt], _sqrt),
    **dict.fromkeys([torch.pow, Tensor.pow, Tensor.__pow__], _pow),
    **dict.fromkeys([torch.norm, Tensor.norm], _norm),
    **dict.fromkeys([torch.std, Tensor.std], _std),
    **dict.fromkeys([torch.dist, Tensor.dist], _dist),
    **dict.fromkeys([torch.hypot, Tensor.hypot], _hypot),
    torch.linalg.vector_norm: vector_norm,
    torch.linalg.norm: _linalg_norm,
    torch.linalg.matrix_norm: _matrix_norm,
    torch.std_mean: _std_mean,
    F.normalize: _normalize,
    F.cosine_similarity: _cosine_similarity,
    F.pairwise_distance: _pairwise_distance,
    torch.cdist: _cdist,
    F.pdist: _pdist,
}
