"""How compiled code tells a profile what it spends its time on, and for which of the user's calls."""

from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple


class Stage(IntEnum):
    """The pass that an operator belongs to. A backward pass is a second one if it differentiates an earlier one."""

    FORWARD = 0
    FIRST_BACKWARD = 1
    SECOND_BACKWARD = 2


class Source(NamedTuple):
    """Why an operator is in a trace. ``call`` is the position of a call in the graph, or ``None`` for our own work."""

    call: int | None
    stage: Stage


OUR_OWN = Source(None, Stage.FORWARD)


class Workload(NamedTuple):
    """What one statement of generated code does.

    Attributes:
        flops: The FLOPs of a plain product or convolution, whichever algorithm runs.
        traffic: The bytes that it reads and writes.
        sources: One for a kernel. For a loop, those of all the operators that were fused into it.
    """

    kind: Literal["kernel", "loop", "pytorch"]
    title: str
    flops: int
    traffic: int
    sources: tuple[Source, ...]


class Share(NamedTuple):
    """An operator's fraction of its phase's time."""

    work: Workload
    fraction: float


Shares = dict[object, Sequence[Share]]  # The keys are phases.


@dataclass
class Stopwatch:
    """What a profile gives compiled code to report to.

    Attributes:
        on_lap: Gets each piece of work with its milliseconds.
        current_layer: Is asked at each call that joins a graph.
        layers: Its answers for the calls of the graph whose code is running.
        shares: For code that can be timed only as a whole, how each phase's time is divided. ``None`` leaves it out.
    """

    on_lap: Callable[[Workload, float], None]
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
_ASKED_TO_COMPILE: ContextVar[list[None] | None] = ContextVar("asked_to_compile", default=None)


@contextmanager
def switched_off() -> Iterator[Sized]:
    """Run nothing compiled in this block, and note no obstacle. It yields a list as long as the calls that asked to."""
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
