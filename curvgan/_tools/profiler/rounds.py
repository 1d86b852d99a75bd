"""Repeats measurements in turns until they are steady, and tells how far their medians can be trusted."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from curvgan.measure import Clock

STEADY = 0.05  # A median is steady if its interval reaches no further from it than this share.
LEAST_ROUNDS = 3
# The range of fewer values holds their distribution's median less than nine times in ten.
TELLING_ROUNDS = 5
_MOST_ROUNDS = 40


class Estimate(NamedTuple):
    """The median of some values, and an interval that holds the true median with about 95% confidence."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        # The number of values below the true median is binomial, whatever their distribution.
        beyond = max(math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))), 0)
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[beyond], ordered[-1 - beyond])

    @property
    def reach(self) -> float:
        """The distance to the interval's further end, as a share of the median."""
        return max(self.high - self.median, self.median - self.low) / (self.median or 1)


def speedup(slow: Sequence[float], fast: Sequence[float]) -> Estimate:
    """Compare the times of the same rounds. Each round's own ratio is free of the machine's drift."""
    ratios = Estimate.of([first / second for first, second in zip(slow, fast, strict=True)])
    of_medians = statistics.median(slow) / statistics.median(fast)
    return Estimate(of_medians, min(ratios.low, of_medians), max(ratios.high, of_medians))


class Budget(NamedTuple):
    """An exact number of rounds, or else the seconds after which no further round starts."""

    repeats: int | None
    seconds: float

    def spend(self, turns: Sequence[Callable[[], object]], times: Sequence[Sequence[float]]) -> None:
        """Take the turns round after round. They append to the ``times``, which are to become steady."""
        clock = Clock()
        for done in range(1, (self.repeats or _MOST_ROUNDS) + 1):
            for turn in turns:
                turn()
            is_late = done >= LEAST_ROUNDS and clock.elapsed_ms() >= 1e3 * self.seconds
            if self.repeats is None and (is_late or all(map(is_steady, times))):
                return


def is_steady(times: Sequence[float]) -> bool:
    return len(times) >= TELLING_ROUNDS and Estimate.of(times).reach <= STEADY
