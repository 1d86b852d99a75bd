"""Calls compiled code until it has settled."""

from collections import Counter
from collections.abc import Callable

from curvgan._compiler.timing import Shares, Stopwatch, Work

MOST_WARMUPS = 8


def warm_up(step: Callable[[], object], shares: Shares | None = None) -> bool:
    """Until two calls in a row run the same code, since the call that verifies a plan runs it twice.

    Returns whether any compiled code ran. ``shares`` is filled as by a ``Stopwatch``.
    """
    before = Counter[Work]()
    counts = Counter[Work]()
    for _ in range(MOST_WARMUPS):
        counts.clear()
        with Stopwatch(lambda work, _: counts.update([work]), shares=shares).running():
            step()
        if counts and counts == before:
            break
        before = counts.copy() or before
    return bool(before)
