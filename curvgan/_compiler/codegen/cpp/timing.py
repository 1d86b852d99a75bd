"""The time of each piece of generated code, while a profile is being taken."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """What one statement of generated code does.

    Attributes:
        flops: Those of a plain product or convolution, whichever algorithm runs.
        traffic: The bytes that it reads and writes.
    """

    kind: Literal["kernel", "loop", "pytorch"]
    title: str
    flops: int
    traffic: int


Laps = defaultdict[Work, list[int]]  # in nanoseconds

current_laps: ContextVar[Laps | None] = ContextVar("current_laps", default=None)


@contextmanager
def timing() -> Iterator[Laps]:
    laps: Laps = defaultdict(list)
    token = current_laps.set(laps)
    try:
        yield laps
    finally:
        current_laps.reset(token)
