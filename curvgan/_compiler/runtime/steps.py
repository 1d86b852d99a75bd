"""Requests that later ones build on, and which of them a plan's call or a rehearsal has answered last."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from curvgan._compiler.ir.graph import Request


@dataclass(eq=False)
class Query:
    """A request with its vectors, which are kept so that it can be answered again.

    Attributes:
        after: All the steps that it builds on, in an order in which they can be taken.
    """

    request: Request
    vectors: Sequence[Tensor]
    after: Sequence[Query]


def with_all_before(steps: Iterable[Query]) -> tuple[Query, ...]:
    return tuple({earlier: None for step in steps for earlier in (*step.after, step)})


class QueriesInEffect:
    """Knows which step's values each request holds at present. That is the step that asked it last."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, weakref.ref[Query]] = {}
        self._builders: dict[Hashable, set[Hashable]] = {}  # These are the keys of the steps that build on each.

    def missing(self, steps: Sequence[Query]) -> list[Query]:
        return [step for step in steps if (held := self._steps.get(step.request.key)) is None or held() is not step]

    def note(self, step: Query) -> None:
        key = step.request.key
        for stale in self._builders.pop(key, ()):
            self._steps.pop(stale, None)
        for earlier in step.request.after:
            self._builders.setdefault(earlier, set()).add(key)
        self._steps[key] = weakref.ref(step)
