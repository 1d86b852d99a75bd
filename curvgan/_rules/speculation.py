"""Lets a rule branch on values inside a trace: the trace takes the usual branch, and checks it each time it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_assumptions: dict[int, list[Tensor]] = {}  # by thread; only forward passes read it


def usually(condition: Tensor) -> bool:
    assumed = _assumptions.get(threading.get_ident())
    if assumed is None:
        return bool(condition)
    assumed.append(condition)
    return True


def is_speculating() -> bool:
    return threading.get_ident() in _assumptions


@contextmanager
def speculating() -> Iterator[list[Tensor]]:
    """Yields the conditions that the block took for granted."""
    try:
        yield _assumptions.setdefault(threading.get_ident(), [])
    finally:
        _assumptions.pop(threading.get_ident(), None)
