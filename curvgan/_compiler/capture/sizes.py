"""Decides which sizes are worth learning, at a layer whose inputs have come in more than a few.

Compiling takes as long as hundreds of calls do. So a size must show that it is one of few, or that it is a usual one.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from torch import Size, Tensor, nn

from curvgan._compiler.ir.notes import Notes
from curvgan._core.types import TorchFunction

FREE_SIZES = 3  # This many need no proof, which serves a batch, a last batch and a test batch.
# While a layer has met at most this many further sizes, one is learned when it has come back twice.
_FEW_SIZES = 16
_RETURNS = 2
# Otherwise it must be seen this often, and more often for each size that has been learned already.
_SIGHTINGS = 16
_FURTHER_SIGHTINGS = 4
_RAREST = 32  # Its count starts again when it has come in less than one of this many calls.


class Sizes(NamedTuple):
    """The shapes of the inputs that a call brings. Its function and the shapes of its parameters name its ``layer``."""

    layer: Hashable
    shapes: tuple[Size, ...]

    @classmethod
    def of(cls, function: TorchFunction, inputs: Collection[Tensor]) -> Sizes:
        weights = (tensor.shape for tensor in inputs if isinstance(tensor, nn.Parameter))
        return cls((function, *weights), tuple(tensor.shape for tensor in inputs))


class _Tally(NamedTuple):
    """``first`` and ``last`` number the function's calls. A *return* is a sighting after a call without one."""

    first: int
    last: int
    sightings: int = 0
    returns: int = 0


class SizeWatch:
    """Counts the sizes that one layer meets, and that have not been learned."""

    def __init__(self) -> None:
        self._tallies = Notes[_Tally]()
        self._met = 0

    def admits(self, sizes: Sizes, call: int, learned: int) -> bool:
        """Count a sighting in the function's call with this number, and tell whether the size may now be learned."""
        tally = self._tallies.get(sizes)
        self._met += tally is None
        if tally is None or call - tally.first > _RAREST * tally.sightings:
            tally = _Tally(call, call)
        tally = _Tally(tally.first, call, tally.sightings + 1, tally.returns + (call > tally.last + 1))
        self._tallies.note(sizes, tally)
        if self._met <= _FEW_SIZES and tally.returns >= _RETURNS:
            return True
        return tally.sightings >= _SIGHTINGS + _FURTHER_SIGHTINGS * max(learned - FREE_SIZES, 0)
