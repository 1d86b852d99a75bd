"""Requests that later ones build on, and which of them a plan's call or a rehearsal has answered last."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from torch import Tensor

from curvgan._compiler.graph import Request


@dataclass(eq=False)
class Step:
    """A request with its vectors, which are kept so that it can be answered again.

    Attributes:
        after: All the steps that it builds on, in an order in which they can be taken.
    """

    request: Request
    vectors: Sequence[Tensor]
    after: Sequence[Step]


def with_all_before(steps: Iterable[Step]) -> tuple[Step, ...]:
    return tuple(dict.fromkeys(earlier for step in steps for earlier in (*step.after, step)))


class StepsInEffect:
    """Knows which step's values each request holds at present. That is the step that asked it last."""

    def __init__(self) -> None:
        self._steps: WeakValueDictionary[Hashable, Step] = WeakValueDictionary()

    def missing(self, steps: Sequence[Step]) -> list[Step]:
        return [step for step in steps if self._steps.get(step.request.key) is not step]

    def note(self, step: Step) -> None:
        key = step.request.key
        for stale in [other for other, own in self._steps.items() if key in own.request.after]:
            del self._steps[stale]
        self._steps[key] = step
