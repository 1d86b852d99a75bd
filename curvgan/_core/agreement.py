"""How far apart two lists of results are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from curvgan._core.precision import widened


def distances(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Return the norm of each difference. Where NaN is expected, any value is accepted."""
    gaps = []
    for own, wanted in zip(map(_wide, found), map(_wide, expected), strict=True):
        gap = torch.where((own == wanted) | wanted.isnan(), 0, own - wanted)
        gaps.append(float(gap.abs().nan_to_num(nan=torch.inf).norm()))
    return torch.tensor(gaps, dtype=torch.float64, device="cpu")


def lengths(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm of each tensor's finite entries."""
    sizes = [float(_wide(tensor).abs().nan_to_num(posinf=0.0).norm()) for tensor in tensors]
    return torch.tensor(sizes, dtype=torch.float64, device="cpu")


def relative_distance(found: Sequence[object], expected: Sequence[object]) -> float:
    """Return the distance of all tensors together, as a share of their length. It is at most 1, or infinite for NaN."""
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if isinstance(a, Tensor) and isinstance(b, Tensor)]
    wanted = [tensor for _, tensor in pairs]
    gap = float(distances([tensor for tensor, _ in pairs], wanted).norm())
    return gap / max(float(lengths(wanted).norm()), gap) if 0 < gap < math.inf else gap


def _wide(tensor: Tensor) -> Tensor:
    return widened(tensor.detach())
