"""An estimate of an operator's diagonal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan.analysis._probes import at_least_float32, not_finite, random_signs
from curvgan.analysis._spectrum import side_of
from curvgan.linalg._operator import Map, as_operator


class Diagonal(NamedTuple):
    """An estimate of an operator's diagonal, as ``analysis.diagonal`` returns it.

    Attributes:
        value: The estimate, as a flat tensor on the operator's device, in float32 or better.
        error: The standard error of each entry, which is infinite if there was only one probe.

    Examples:
        >>> H = point.block("D", "D")
        >>> by_parameter = H.unflatten(curvgan.analysis.diagonal(H, probes=8).value)
    """

    value: Tensor
    error: Tensor


def diagonal(operator: Map, probes: int = 64, *, seed: int = 0, like: Tensor | None = None) -> Diagonal:
    """Estimate an operator's diagonal as the mean of ``v * (A v)`` over vectors of random signs (Bekas et al. 2007).

    An entry's error comes from the other entries of its row. So it may exceed the entry itself, and an estimate may be
    negative where the true entry is not.

    Args:
        operator: A square operator, a matrix, or a function of a vector.
        probes: The number of products. Four times as many halve the error.
        seed: Chooses the vectors. The global random state is not used.
        like: For a function, a flat vector with the size, dtype and device of its argument.

    Returns:
        The estimate, and each entry's standard error.

    Examples:
        >>> curvgan.analysis.diagonal(torch.diag(torch.tensor([1.0, 2.0])), probes=4).value
        tensor([1., 2.])
    """
    operator = as_operator(operator, like)
    mean = at_least_float32(torch.zeros(side_of(operator), dtype=operator.dtype, device=operator.device))
    squares = torch.zeros_like(mean)
    # This is Welford's recurrence. A plain sum of squares would cancel where the error is small.
    for count, probe in enumerate(random_signs(operator, probes, seed), 1):
        surprise = (at_least_float32(operator @ probe) * probe).sub_(mean)
        mean.add_(surprise, alpha=1 / count)
        squares.addcmul_(surprise, surprise, value=1 - 1 / count)
    if not mean.isfinite().all():
        raise not_finite()
    error = squares.div_(probes * (probes - 1)).sqrt_() if probes > 1 else squares.fill_(math.inf)
    return Diagonal(mean, error)
