"""A game's loss with its arguments: one batch or several, and one function or one for each player."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from curvgan._errors import CurvganError

if TYPE_CHECKING:
    from curvgan._game.game import Game


class Microbatches:
    """Several batches, each a tuple of the loss's arguments, to be taken as one whose loss is the mean of theirs.

    Pass it alone to ``step`` or ``linearize``. Only one batch's graph exists at a time, so each product calls the loss
    on all of them again, with the same random draws and buffers.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
            raise CurvganError("Microbatches takes a list of batches, such as [(x1, z1), (x2, z2)].")
        self.batches = [tuple(batch) if isinstance(batch, tuple | list) else (batch,) for batch in batches]
        if not self.batches:
            raise CurvganError(
                "Microbatches is empty. Give it one batch or more; an iterator is used up after one pass."
            )


class SeparateLosses:
    """One function for each player, as one that returns a dict. Their ``aux`` comes back by player."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self.functions = dict(functions)

    def __call__(self, /, *batch: Any, **keywords: Any) -> tuple[dict[str, Any], Any]:
        results = {player: function(*batch, **keywords) for player, function in self.functions.items()}
        aux = {player: value[1] for player, value in results.items() if isinstance(value, tuple) and len(value) == 2}
        return {player: value[0] if player in aux else value for player, value in results.items()}, aux or None


class Loss(NamedTuple):
    """Calls without arguments, whose mean is the loss."""

    parts: Sequence[Callable[[], Any]]
    several: bool = False  # they are microbatches, even if there is one
    autocast: torch.dtype | None = None  # as the caller had it; later calls come from elsewhere


def bind(
    game: Game,
    batch: Sequence[Any],
    keywords: Mapping[str, Any],
    player: str | None = None,
    like: Loss | None = None,
    device: torch.device | None = None,
) -> Loss:
    """With a ``player``, only that one's loss is needed. ``like`` lends its autocast setting."""
    function, several = game.loss, any(isinstance(argument, Microbatches) for argument in batch)
    if several and len(batch) > 1:
        raise CurvganError("Microbatches holds all of the loss's arguments. Pass it alone, and shared ones by keyword.")
    if player is not None and isinstance(function, SeparateLosses):
        function = SeparateLosses({p: f if p == player else _no_loss for p, f in function.functions.items()})
    kind = (device or game.members.device()).type
    cast = like.autocast if like else torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return Loss(
        [partial(function, *part, **keywords) for part in (batch[0].batches if several else [batch])], several, cast
    )


def _no_loss(*_: Any, **__: Any) -> None:
    return None
