"""Decides whether two lists of results agree.

How far rounding moves a result depends on its dtype, on TF32, on atomic sums and on the kinks before it. So where two
results are not plainly equal, that noise is measured, by further runs of the reference.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from curvgan._core.precision import widened

_MARGIN = 10


def agree(
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    *,
    share: float,
    floor: Callable[[Tensor], Tensor],
    reruns: Iterable[Sequence[Tensor]],
    most_noise: float = math.inf,
) -> bool:
    """Whether each result is within rounding of the one that is expected.

    Args:
        share: The error that is allowed without more ado, as a share of that result's length.
        floor: Takes all lengths, and gives a further allowance for the results that are nothing but noise.
        reruns: Other results that are as right as the expected ones. They are read only if they are needed.
        most_noise: The largest allowance that one of those may add, as a share of the longest result.
    """
    if not expected:
        return True
    gaps = distances(found, expected)
    sizes = lengths(expected)
    allowed = share * sizes + floor(sizes)
    for rerun in reruns if (gaps > allowed).any() else ():
        noise = _MARGIN * distances(rerun, expected).nan_to_num(posinf=0.0)
        allowed += noise.clamp(max=most_noise * sizes.max()) if most_noise < math.inf else noise
    return not (gaps > allowed).any()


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
