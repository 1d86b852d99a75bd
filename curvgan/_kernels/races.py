"""Times kernels against each other, and keeps the winner on disk for a while, so that results repeat."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from curvgan._kernels import disk_cache, native
from curvgan.measure import HOST, Clock, timed

STOCK = "pytorch"
# A kernel gets each further turn only while its time is within this factor of the best. The first turn is slow for
# every kernel, because it touches fresh memory.
_ALLOWED_LAGS = math.inf, math.inf, 2.5, 1.7, 1.4, 1.25, 1.15
_HOUR = 3600
_QUIET_LIFE = 30 * 24 * _HOUR
_BUSY_LIFE = _HOUR
_LEAST_SHARE = 0.9  # On a quiet machine, this thread runs for at least this share of the elapsed time.
_MOST_SPREAD = 1.5  # On a quiet machine, the winner's two best times differ by at most this factor.
_INCUMBENT = 0.9  # Changing the kernel changes the rounding, so a new kernel must win by more than the timing noise.


class Times(NamedTuple):
    seconds: Mapping[str, float]
    was_quiet: bool


class _Winner(NamedTuple):
    name: str
    expires: float  # In the seconds of `time.time`.


_expiries: ContextVar[list[float]] = ContextVar("expiries")


@contextmanager
def noting_expiries() -> Iterator[list[float]]:
    """Collect the expiry time of every winner that this block asks for.

    Code built on those winners expires with them.
    """
    token = _expiries.set(noted := list[float]())
    try:
        yield noted
    finally:
        _expiries.reset(token)


def winner(key: object, measure: Callable[[], Times], stock_margin: float) -> str:
    """Return the name of the fastest kernel, measuring only if needed."""

    def judged(old: bytes | None) -> bytes:
        return json.dumps(_judged(measure(), _read(old) if old else None, stock_margin)).encode()

    key = key, native.shortcomings()
    found = _read(disk_cache.remembered("kernel", key, judged, lambda old: time.time() < _read(old).expires))
    _expiries.get([]).append(found.expires)
    return found.name


def _read(content: bytes) -> _Winner:
    return _Winner(*json.loads(content))


def _judged(times: Times, before: _Winner | None, stock_margin: float) -> _Winner:
    def score(name: str) -> float:
        is_incumbent = before is not None and name == before.name
        return times.seconds[name] * (stock_margin if name == STOCK else 1) * (_INCUMBENT if is_incumbent else 1)

    return _Winner(min(times.seconds, key=score), time.time() + (_QUIET_LIFE if times.was_quiet else _BUSY_LIFE))


def race(contestants: Mapping[str, Callable[[], object]]) -> Times:
    """Time each kernel a few times and keep its best time. Kernels that lag behind get no further turns."""
    turns = {name: [math.inf] for name in contestants}
    _held = native.workspace()
    clock = Clock()
    own = time.thread_time()
    for lag in _ALLOWED_LAGS:
        for name, work in contestants.items():
            if min(turns[name]) <= lag * min(map(min, turns.values())):
                turns[name].append(timed(work, HOST)[1] / 1e3)
    share = (time.thread_time() - own) / (clock.elapsed_ms() / 1e3)
    best, second, *_ = min(map(sorted, turns.values()))
    return Times(
        {name: min(own) for name, own in turns.items()}, share >= _LEAST_SHARE and second <= _MOST_SPREAD * best
    )
