"""Times kernels against each other, and keeps the winner on disk for a while, so that results repeat."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from curvgan import _cache
from curvgan._kernels import native

STOCK = "pytorch"
# How far behind the best a kernel may be and still get each further turn. The first turn pays for fresh memory.
_ALLOWED_LAGS = math.inf, math.inf, 2.5, 1.7, 1.4, 1.25, 1.15
_HOUR = 3600
_QUIET_LIFE = 30 * 24 * _HOUR
_BUSY_LIFE = _HOUR
_LEAST_SHARE = 0.9  # of the time that passes, which this thread gets on a quiet machine
_MOST_SPREAD = 1.5  # between the winner's two best turns
_INCUMBENT = 0.9  # a change of kernel changes the rounding, so it must gain more than the noise


class Times(NamedTuple):
    seconds: Mapping[str, float]
    was_quiet: bool


class _Verdict(NamedTuple):
    name: str
    expires: float  # as `time.time` counts


_expiries: ContextVar[list[float]] = ContextVar("expiries")


@contextmanager
def noting_expiries() -> Iterator[list[float]]:
    """Those of all the winners that are asked for in this block. What is built on them lasts no longer."""
    token = _expiries.set(noted := list[float]())
    try:
        yield noted
    finally:
        _expiries.reset(token)


def winner(key: object, measure: Callable[[], Times], stock_margin: float) -> str:
    """If another process finishes first, its answer holds."""
    verdict = _stored(key)
    if verdict is None or verdict.expires <= time.time():
        own = _judged(measure(), verdict, stock_margin)
        meanwhile = _stored(key)
        verdict = meanwhile if meanwhile and meanwhile != verdict else own
        _cache.write("kernel", key, json.dumps(verdict).encode())
    _expiries.get([]).append(verdict.expires)
    return verdict.name


def _stored(key: object) -> _Verdict | None:
    content = _cache.read("kernel", key)
    return _Verdict(*json.loads(content)) if content else None


def _judged(times: Times, before: _Verdict | None, stock_margin: float) -> _Verdict:
    def score(name: str) -> float:
        is_incumbent = before is not None and name == before.name
        return times.seconds[name] * (stock_margin if name == STOCK else 1) * (_INCUMBENT if is_incumbent else 1)

    return _Verdict(min(times.seconds, key=score), time.time() + (_QUIET_LIFE if times.was_quiet else _BUSY_LIFE))


def timed(contestants: Mapping[str, Callable[[], object]]) -> Times:
    """The least of a few turns each. Those that lag behind drop out one by one."""
    turns = {name: [math.inf] for name in contestants}
    _held = native.workspace()
    wall = time.perf_counter()
    own = time.thread_time()
    for lag in _ALLOWED_LAGS:
        for name, work in contestants.items():
            if min(turns[name]) <= lag * min(map(min, turns.values())):
                start = time.perf_counter()
                work()
                turns[name].append(time.perf_counter() - start)
    share = (time.thread_time() - own) / (time.perf_counter() - wall)
    best, second, *_ = min(map(sorted, turns.values()))
    return Times(
        {name: min(own) for name, own in turns.items()}, share >= _LEAST_SHARE and second <= _MOST_SPREAD * best
    )
