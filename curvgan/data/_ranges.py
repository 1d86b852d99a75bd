"""Which values of a set of pixels mean black and white."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag

Range = tuple[float, float]
# From the least and the greatest value and the dtype, the range, if there is an obvious one.
Guess = Callable[[float, float, np.dtype], Range | None]

BYTES: Range = 0, 255
DIM = 32  # An image whose bytes all stay below this looks black.

_OVERSHOOT = 0.1  # Resampling and noise can push values beyond their range by this share of it.
SURVEYED = 256  # This many images, evenly spread, show whether a guessed range suits a set.
_MOST_BLACK = 0.01  # This share of them may be nearly black by their own nature.
_PIXELS_FOR_A_HOT_ONE = 1000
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


def range_of(low: float, high: float, dtype: np.dtype, name: object, rule: Range | Guess) -> Range:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise CurvganError(f"{name} has pixels that are NaN or infinite. Replace them, or leave those images out.")
    found = rule(low, high, dtype) if callable(rule) else rule
    if found is None:
        raise CurvganError(
            f"{name} has values from {low:g} to {high:g}, which is no usual range. Say which are black and white, as "
            f"in {flag('pixel_range')} {low:g} {high:g}, or scale them to [0, 1], [-1, 1] or [0, 255]."
        )
    return found


def require_visible(samples: Iterable[np.ndarray], limits: Range, name: object) -> None:
    """Refuse a range that was guessed from a set's brightest value, if it would leave images of that set black.

    That happens where the set mixes ranges, and where a few hot pixels lie far above all others.
    """
    black, white = limits
    peaks = []
    for values in samples:
        hot = values.size // _PIXELS_FOR_A_HOT_ONE + 1
        brightest = np.sort(values, axis=None)[-1 - hot :].astype(np.float64)
        peaks.append((brightest[[-1, 0]] - black) / (white - black))
    highest, usual = np.array(peaks).reshape(-1, 2).T
    # Blank images, and those of only a few dots, look the same in any range.
    is_mixed = np.count_nonzero((usual > 0) & (highest < 1.2 / 255)) > _MOST_BLACK * len(highest)
    is_outshone = np.count_nonzero((usual > 0) & (usual < DIM / 255)) > len(usual) / 2
    if is_mixed or is_outshone:
        raise CurvganError(
            f"The brightest values in {name} suggest that {white:g} is white, but other images would then be black. "
            f"Bring all images to one range, or say which values are black and white with {flag('pixel_range')} BLACK "
            "WHITE."
        )


def to_bytes(values: np.ndarray, limits: Range) -> np.ndarray:
    black, white = limits
    return ((values.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
