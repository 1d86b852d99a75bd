"""What the code around a capture may ask of it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Vettable(Protocol):
    is_vetted: bool


class Caller:
    """The code that calls a compiled function. This class stands for the user's own, which asks for nothing.

    Attributes:
        purpose: Graphs with different purposes are compiled apart, so that none computes another's gradients.
        reads_autograd: Whether it watches the eager calls and inspects their autograd graph. It then vets the nodes of
            custom Functions itself, and has to see each use of a tensor that has been frozen.
        keeps_saved_tensors: Whether it keeps the tensors that a checkpoint would compute again.
        needs_every_node: Whether a graph must run eagerly unless it holds all of the results' derivatives.
    """

    purpose: Hashable = None
    reads_autograd = False
    keeps_saved_tensors = False
    needs_every_node = False

    def admits(self, graph: Vettable) -> bool:
        """Whether compiled code may stand in for this graph."""
        return True

    def on_obstacle(self) -> None:
        """Hear that something is about to run eagerly."""

    def before_write(self, tensors: Sequence[Tensor], copies: Iterable[Tensor | None] = ()) -> None:
        """Hear that these tensors are about to change. ``copies`` may hold a copy of each that exists already."""

    def before_draw(self, generator: torch.Generator) -> None:
        """Hear that one of the user's own generators is about to be used."""

    def after_making(self, result: Tensor, operands: Sequence[Tensor]) -> None:
        """Hear of a result that an eager call has made."""


THE_USER = Caller()
