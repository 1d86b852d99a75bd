"""What a profile may say about its totals, given their noise."""

from collections.abc import Iterator, Sequence

from curvgan._core.text import milliseconds
from curvgan._tools.profiler.records import Measurement
from curvgan._tools.profiler.rounds import LEAST_ROUNDS, STEADY, TELLING_ROUNDS, Estimate, speedup


def interval_of(run: Measurement) -> str:
    return f"{milliseconds(run.low_ms)} to {milliseconds(run.high_ms)}" if len(run.rounds_ms) > 1 else "-"


def comparison(first: Measurement, second: Measurement) -> tuple[Estimate, bool]:
    """Return how many times as fast the second is, and whether the noise allows to tell which one is faster."""
    gain = speedup(first.rounds_ms, second.rounds_ms)
    rounds = len(first.rounds_ms)
    # Three or four ratios may all fall on one side by chance, so there the two ranges must also lie apart.
    are_apart = first.low_ms > second.high_ms or second.low_ms > first.high_ms
    is_telling = rounds >= TELLING_ROUNDS or (rounds >= LEAST_ROUNDS and are_apart)
    return gain, is_telling and not gain.low <= 1 <= gain.high


def times_as_fast(gain: Estimate) -> str:
    return f"{gain.median:.2f} times as fast" + (
        f" ({gain.low:.2f} to {gain.high:.2f})" if gain.low < gain.high else ""
    )


def undecided(first: Measurement, second: Measurement) -> str:
    gain, _ = comparison(first, second)
    ratios = f"{gain.low:.2f} to {gain.high:.2f}" if gain.low < gain.high else f"{gain.median:.2f}"
    return (
        f"The noise does not allow to tell {second.backend!r} from {first.backend!r}: the ratio of their speeds "
        f"was {ratios}."
    )


def against_the_first(runs: Sequence[Measurement]) -> Iterator[str]:
    first, *others = runs
    for run in others:
        gain, is_clear = comparison(first, run)
        yield f"Beside {first.backend}, {run.backend} is {times_as_fast(gain)}." if is_clear else undecided(first, run)


def steadiness(runs: Sequence[Measurement]) -> str:
    rounds = len(runs[0].rounds_ms)
    if rounds < TELLING_ROUNDS:
        return f"{rounds} round{'s are' if rounds > 1 else ' is'} too few to show the noise. Raise repeats or seconds."
    if all(run.is_steady for run in runs):
        return f"These are medians of {rounds} rounds, each known to {STEADY:.0%}."
    reach = max(Estimate(run.total_ms, run.low_ms, run.high_ms).reach for run in runs)
    return (
        f"The times are not steady: after {rounds} rounds, a median may be off by {reach:.0%}. Stop other work on this "
        "machine, or raise repeats or seconds."
    )
