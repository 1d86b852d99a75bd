"""What the ways to update share."""

from collections.abc import Mapping, Sequence
from itertools import starmap
from operator import call
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, optim

from curvgan.optim._bases import Subtract

BareCall = tuple[Any, ...]  # This is a function followed by its arguments.


class Group(NamedTuple):
    base: optim.Optimizer
    settings: Mapping[str, Any]
    keys: tuple[str, ...] | None


class UpdateEntry(NamedTuple):
    weight: Tensor
    start: int  # The weight's offset in the flat direction.
    group: int
    state: Mapping[str, Tensor]


class Update:
    """An update that is ready to be made by ``calls``, none of which runs Python code. The last returns 0 or ``False``
    if it declined.

    Attributes:
        results: The new values, which must be checked for being finite first.
        summary: In place of those, one vector that is finite only if all is. It has the step's unread values, then the
            extremes of the direction, and then those of the new values.
    """

    def __init__(
        self,
        direction: Tensor,
        calls: Sequence[BareCall],
        results: Sequence[Tensor] = (),
        *,
        summary: Tensor | None = None,
        changed: Sequence[Tensor] = (),
    ) -> None:
        """``changed`` are the tensors that the calls write without telling autograd."""
        self.direction = direction
        self.results = results
        self.summary = summary
        self._changed = changed
        self._calls = calls
        self._returned: list[object] = []

    @property
    def is_made(self) -> bool:
        return bool(self._returned) and self._returned[-1] != 0

    def make(self) -> bool:
        if self._changed:
            torch.autograd.graph.increment_version(self._changed)
        # No line of Python runs between making the calls and recording them, so Ctrl-C cannot come between the two.
        self._returned.extend(starmap(call, self._calls))
        return self.is_made


class UpdateTable(Protocol):
    def is_current(self) -> bool:
        """Whether the table still describes its tensors, given that they are the same objects."""

    def update(self, groups: Sequence[Group], direction: Tensor, unread: Sequence[Tensor]) -> Update | None:
        """Prepare an update. ``unread`` are the values on the device that the step has yet to check."""


def state_keys(base: optim.Optimizer, g: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the keys of the state that the update reads, or ``None`` for an optimizer that is not known to be
    elementwise.
    """
    kind = type(base)
    if kind is Subtract:
        return ()
    if kind not in (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW) or g["maximize"] or g["differentiable"]:
        return None
    buffer = ("momentum_buffer",) * bool(g.get("momentum"))
    if kind is optim.SGD:
        return buffer
    if kind is optim.RMSprop:
        return ("step", "square_avg", *buffer, *("grad_avg",) * g["centered"])
    return ("step", "exp_avg", "exp_avg_sq", *("max_exp_avg_sq",) * g["amsgrad"])
