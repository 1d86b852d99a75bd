"""Keeps placeholders from call to call, since making one takes longer than all else that a known call needs."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from curvgan._compiler.capture.placeholders import Link, placeholder
from curvgan._compiler.ir.graph import TensorForm


@dataclass(eq=False, slots=True)
class Made:
    """One new result of one call in the tree."""

    number: int
    form: TensorForm
    kind: type[Tensor]


class Ender:
    """Ends the graph of the capture that is using a stock. Each of the stock's placeholders links to it."""

    action: Callable[[], object] | None = None

    def __call__(self) -> None:
        if self.action is not None:
            self.action()


class Stock(dict[Made, Tensor]):
    """The placeholder of each result, which is made at its first use. One capture at a time may use a stock."""

    def __init__(self) -> None:
        self.end_graph = Ender()

    def __missing__(self, made: Made) -> Tensor:
        self[made] = placeholder(made.form, Link(self.end_graph, made.number, place=made), made.kind)
        return self[made]


def _reference_counts(blanks: Iterable[object]) -> Iterable[int]:
    return map(sys.getrefcount, blanks)


# This is the reference count of an object that one table holds.
(_HELD_ONCE,) = _reference_counts({0: object()}.values())


def held_elsewhere(blanks: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Return those of a graph's placeholders that anything holds besides ``blanks`` and their stock."""
    is_held = list(map((_HELD_ONCE + 1).__lt__, _reference_counts(blanks.values())))
    return dict(compress(blanks.items(), is_held))


def marked(blanks: Mapping[int, Tensor]) -> list[int]:
    """Return those that the user's code would know again, by an attribute that it has set or by a weak reference."""
    weak_references = list(map(weakref.getweakrefcount, blanks.values()))
    attributes = list(map(len, map(vars, blanks.values())))
    if not any(weak_references) and max(attributes, default=1) == 1:
        return []
    return [number for number, weak, own in zip(blanks, weak_references, attributes, strict=True) if weak or own > 1]
