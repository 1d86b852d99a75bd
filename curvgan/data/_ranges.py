"""Which values of a set of pixels mean black and white."""

import math
from collections.abc import Callable

import numpy as np

from curvgan._errors import CurvganError

Range = tuple[float, float]
# From the least and the greatest value and the dtype, the range, if there is an obvious one.
Guess = Callable[[float, float, np.dtype], Range | None]

BYTES: Range = 0, 255
DIM = 32  # An image whose bytes all stay below this looks black.

_OVERSHOOT = 0.1  # Resampling and noise can push values beyond their range by this share of it.
_DEPTHS = 10, 12, 14, 16


def obvious(low: float, high: float, dtype: np.dtype) -> Range | None:
    """A usual range that holds the values, and that they fill well enough to rule the others out."""
    if dtype.kind in "iu" and dtype.itemsize == 1 and (high > 1 or low < -1):
        return (-128, 127) if low < 0 else (0, 255)
    usual: list[tuple[float, float, bool]] = [
        (0, 1, high > 0.01 or low == high),
        (-1, 1, low < -0.25),
        (0, 255, high >= 64),
    ]
    usual += [(0, 2**bits - 1, high >= 2 ** (bits - 1)) for bits in _DEPTHS]
    for black, white, filled in usual:
        slack = _OVERSHOOT * white * (dtype.kind == "f")
        if filled and black - slack <= low and high <= white + slack:
            return black, white
    return None


def narrowest(low: float, high: float, _: np.dtype) -> Range | None:
    """The range that a run of format 1 used and did not store."""
    return next(
        ((b, w) for b, w in ((0, 1), (-1, 1), (0, 255), (0, 65535)) if b - 0.01 <= low and high <= w + 0.01), None
    )


def range_of(low: float, high: float, dtype: np.dtype, name: object, rule: Range | Guess) -> Range:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise CurvganError(f"{name} has pixels that are NaN or infinite. Replace them, or leave those images out.")
    found = rule(low, high, dtype) if callable(rule) else rule
    if found is None:
        raise CurvganError(
            f"{name} has values from {low:g} to {high:g}, which is no usual range. Say which are black and white, as "
            f"in --pixel-range {low:g} {high:g}, or scale them to [0, 1], [-1, 1] or [0, 255]."
        )
    return found


def to_bytes(values: np.ndarray, limits: Range) -> np.ndarray:
    black, white = limits
    return ((values.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
