"""How compiled code tells a profile what it spends its time on, and for which of the user's calls."""

from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple


class Stage(IntEnum):
    """A backward pass is a second one if it differentiates the results of an earlier one."""

    FORWARD = 0
    FIRST_BACKWARD = 1
    SECOND_BACKWARD = 2


class Source(NamedTuple):
    """Why an operator is in a trace. ``call`` is the position of a call in the graph, or ``None`` for our own work."""

    call: int | None
    stage: Stage


OUR_OWN = Source(None, Stage.FORWARD)


class Work(NamedTuple):
    """What one statement of generated code does.

    Attributes:
        flops: Those of a plain product or convolution, whichever algorithm runs.
        traffic: The bytes that it reads and writes.
        sources: One for a kernel, and for a loop those of all the operators that were fused into it.
    """

    kind: Literal["kernel", "loop", "pytorch"]
    title: str
    flops: int
    traffic: int
    sources: tuple[Source, ...]


class Share(NamedTuple):
    """An operator's fraction of its phase's time."""

    work: Work
    fraction: float


Shares = dict[object, Sequence[Share]]  # by phase


@dataclass
class Stopwatch:
    """
    Attributes:
        on_lap: Gets each piece of work with its milliseconds.
        current_layer: Is asked at each call that joins a graph.
        layers: Its answers for the calls of the graph whose code is running.
        shares: For code that can be timed only as a whole, how each phase's time is divided. ``None`` leaves it out.
    """

    on_lap: Callable[[Work, float], None]
    current_layer: Callable[[], Hashable] = lambda: None
    layers: Sequence[Hashable] = ()
    shares: Shares | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        token = STOPWATCH.set(self)
        try:
            yield
        finally:
            STOPWATCH.reset(token)


STOPWATCH: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)
_IS_TIMED = ContextVar("is_timed", default=False)
_ASKED_TO_COMPILE: ContextVar[list[None] | None] = ContextVar("asked_to_compile", default=None)


@contextmanager
def timed_from_outside() -> Iterator[None]:
    token = _IS_TIMED.set(True)
    try:
        yield
    finally:
        _IS_TIMED.reset(token)


def is_profiled() -> bool:
    """Such a call is not weighed. Instruments would tip the scales, and a weighed call is slower than later ones."""
    return _IS_TIMED.get() or STOPWATCH.get() is not None


@contextmanager
def switched_off() -> Iterator[Sized]:
    """Nothing runs compiled in this block, and no obstacle is noted. It yields the calls that would have."""
    asked: list[None] = []
    token = _ASKED_TO_COMPILE.set(asked)
    try:
        yield asked
    finally:
        _ASKED_TO_COMPILE.reset(token)


def is_switched_off() -> bool:
    if (asked := _ASKED_TO_COMPILE.get()) is not None:
        asked.append(None)
    return asked is not None
