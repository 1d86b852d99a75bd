"""Calls compiled code until it has settled."""

from collections import Counter
from collections.abc import Callable

from curvgan._compiler.ir.timing import Shares, Stopwatch, Workload

MOST_WARMUPS = 8


def warm_up(step: Callable[[], object], shares: Shares | None = None) -> bool:
    """Call the step until two calls in a row run the same code, and return whether any compiled code ran.

    One call is not enough, since the call that verifies a plan runs its code twice. ``shares`` is filled as by a
    ``Stopwatch``.
    """
    before = Counter[Workload]()
    counts = Counter[Workload]()
    for _ in range(MOST_WARMUPS):
        counts.clear()
        with Stopwatch(lambda work, _: counts.update([work]), shares=shares).running():
            step()
        if counts and counts == before:
            break
        before = counts.copy() or before
    return bool(before)
