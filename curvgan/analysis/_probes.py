"""The random vectors that traces and densities are estimated from."""

from collections.abc import Iterator
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, NotFiniteError
from curvgan.linalg._operator import Operator

MOST_PROBES = 100_000


def require_whole(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise CurvganError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")


def random_signs(operator: Operator, probes: int, seed: int) -> Iterator[Tensor]:
    """Vectors of 1 and -1. They are the same on every device, and take nothing from the global random state."""
    require_whole("probes", probes, 1, MOST_PROBES)
    require_whole("seed", seed, 0, 2**63 - 1)
    generator = np.random.default_rng(seed)
    size = operator.shape[1]

    def draw() -> Tensor:
        bits = np.unpackbits(np.frombuffer(generator.bytes(-(-size // 8)), np.uint8), count=size)
        return torch.from_numpy(bits).to(operator.device).to(operator.dtype).mul_(2).sub_(1)

    return (draw() for _ in range(probes))


def at_least_float32(vector: Tensor) -> Tensor:
    """Widen a vector before summing it.

    A sum over millions of entries overflows float16, and keeps only three digits in bfloat16.
    """
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


def not_finite() -> NotFiniteError:
    return NotFiniteError("A product with the operator is not finite. Look for NaN or infinity in what it is made of.")


def layer_of(path: str) -> str:
    """A parametrization, such as spectral norm, keeps the weight in a module of its own, which is no layer."""
    layer, found, _ = path.partition(".parametrizations.")
    return layer if found else path.rpartition(".")[0] or path
