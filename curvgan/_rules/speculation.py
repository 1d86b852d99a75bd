"""Lets a rule branch on values inside a trace: the trace takes the usual branch, and checks it each time it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

# The assumptions of each thread's trace. Only forward passes read them. ``None`` stands for a trace that assumes
# nothing.
_assumptions: dict[int, list[Tensor] | None] = {}


def usually(condition: Tensor) -> bool:
    """Whether a rule may take its short branch. The other branch must be right whatever the condition is."""
    if not is_speculating():
        # Unlike bool(), this calls no operator, so the compiler does not take it for a read by the user's code.
        return bool(condition.tolist())
    assumed = _assumptions[threading.get_ident()]
    if assumed is not None:
        assumed.append(condition)
    return assumed is not None


def is_speculating() -> bool:
    return threading.get_ident() in _assumptions


@contextmanager
def speculating(*, is_cautious: bool = False) -> Iterator[list[Tensor]]:
    """Yield the conditions that the block assumed.

    A cautious block assumes nothing, and takes the general branch of every rule.
    """
    assumed: list[Tensor] = []
    try:
        _assumptions[threading.get_ident()] = None if is_cautious else assumed
        yield assumed
    finally:
        _assumptions.pop(threading.get_ident(), None)
