"""A game's loss with its arguments: one batch or several, and one function or one for each player."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch

from curvgan._core.errors import CurvganError
from curvgan._game.definition import GameDefinition
from curvgan._torch.private.threads import is_any_autocast_on

# The length of each tensor, array and list in a batch, by its place there.
Lengths = dict[str, int]

_GIVE_WEIGHTS = "Say how much each batch weighs, with weights=."
_GIVE_A_WEIGHT = "Say how much each rank's batch weighs, as in Microbatches([batch], weights=[count])."


class Microbatches:
    """Several batches that are taken as one, whose loss is the mean of theirs. This is gradient accumulation.

    Pass it as the only positional argument of ``step``, ``linearize`` or ``hessian``. Only one batch's graph exists at
    a time, so each Hessian-vector product calls the loss on all of them again, with the same random draws and buffers.

    Args:
        batches: The batches, each a tuple of the loss's arguments.
        weights: A weight for each batch, in any unit. By default a batch weighs as much as it has samples. That count
            is the length of those of its tensors, arrays and lists whose length differs between the batches.

    Examples:
        >>> halves = curvgan.Microbatches(zip(real.chunk(2), z.chunk(2)))
        >>> curvgan.optim.ACGD(game).step(halves).converged
        True
    """

    def __init__(self, batches: Iterable[object], *, weights: Iterable[float] | None = None) -> None:
        if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
            raise CurvganError("Microbatches takes a list of batches, such as [(x1, z1), (x2, z2)].")
        self.batches = [tuple(batch) if isinstance(batch, tuple | list) else (batch,) for batch in batches]
        if not self.batches:
            raise CurvganError(
                "Microbatches is empty. Give it one batch or more; an iterator is used up after one pass."
            )
        self.has_own_weights = weights is not None
        if weights is None:
            self.weights = _sizes_of(list(map(_lengths_in, self.batches)), "microbatches", _GIVE_WEIGHTS)
        else:
            self.weights = _checked(weights, len(self.batches))


def _checked(weights: Iterable[float], count: int) -> list[float]:
    try:
        values = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or not all(0 <= value < math.inf for value in values) or not any(values):
        raise CurvganError(
            f"weights must be {count} finite numbers, one for each microbatch, none negative and not all zero. "
            f"It is {reprlib.repr(weights)}."
        )
    return values


def _lengths_in(batch: Sequence[object]) -> Lengths:
    return dict(pair for position, argument in enumerate(batch) for pair in _lengths(argument, f"argument {position}"))


def _sizes_of(lengths: Sequence[Lengths], what: str, advice: str) -> list[float]:
    """Count each batch's samples.

    A length that is the same in all batches is ignored, since it may be that of something shared.
    """
    common = {place: [own[place] for own in lengths] for place in lengths[0] if all(place in own for own in lengths)}
    varying = [(place, sizes) for place, sizes in common.items() if len(set(sizes)) > 1]
    if not varying:
        return [1.0] * len(lengths)
    first_place, first = varying[0]
    for place, sizes in varying:
        if any(size * sum(first) != other * sum(sizes) for size, other in zip(sizes, first, strict=True)):
            raise CurvganError(
                f"The {what} have no one size: {first_place} has the lengths {reprlib.repr(first)}, and {place} "
                f"has {reprlib.repr(sizes)}. {advice}"
            )
    if 0 in first:
        raise CurvganError(f"Microbatch {first.index(0)} has no samples, so it has no mean. Leave it out.")
    return list(map(float, first))


def _lengths(value: object, place: str) -> Iterator[tuple[str, int]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _lengths(item, f"{place}[{key!r}]")
    elif isinstance(value, Sized) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) != 0:
        yield place, len(value)
        for position, item in enumerate(value if isinstance(value, tuple | list) else ()):
            yield from _lengths(item, f"{place}[{position}]")


class Extent(NamedTuple):
    """How much data one rank has: the lengths in each of its batches, or the sum of the weights that it gave them."""

    lengths: list[Lengths]
    weight: float | None = None


def _extent_of(batch: Sequence[Any], keywords: Mapping[str, object]) -> Extent:
    if not batch or not isinstance(batch[0], Microbatches):
        return Extent([_lengths_in([*batch, *keywords.values()])])
    several = batch[0]
    return Extent([], sum(several.weights)) if several.has_own_weights else Extent([*map(_lengths_in, several.batches)])


def ranks_weights(extents: Sequence[Extent]) -> list[float]:
    """Weigh the ranks as if all their batches were the microbatches of one process."""
    given = [extent.weight for extent in extents if extent.weight is not None]
    if len(given) == len(extents):
        return given
    if given:
        raise CurvganError("Only some ranks have given their microbatches weights=. Give them on all or on none.")
    sizes = iter(_sizes_of([own for extent in extents for own in extent.lengths], "ranks' batches", _GIVE_A_WEIGHT))
    return [sum(islice(sizes, len(extent.lengths))) for extent in extents]


class SeparateLosses:
    """Joins one loss function for each player into one that returns a dict. Their ``aux`` comes back by player."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self.functions = dict(functions)

    def __call__(self, /, *batch: object, **keywords: object) -> tuple[dict[str, object], object]:
        results = {player: function(*batch, **keywords) for player, function in self.functions.items()}
        aux = {player: value[1] for player, value in results.items() if isinstance(value, tuple) and len(value) == 2}
        return {player: value[0] if player in aux else value for player, value in results.items()}, aux or None


class Loss(NamedTuple):
    """Calls without arguments, whose weighted mean is the loss."""

    parts: Sequence[Callable[[], object]]
    several: bool = False  # This is true for Microbatches, even if it holds only one.
    # This records the caller's autocast, since later calls of the loss come from elsewhere.
    autocast: torch.dtype | None = None
    weights: Sequence[float] = (1.0,)  # The largest weight is 1, so that equal weights cause no rounding.
    extent: Callable[[], Extent] = partial(Extent, [{}])  # This is called only if there are other ranks.


def bind(
    game: GameDefinition,
    batch: Sequence[Any],
    keywords: Mapping[str, object],
    player: str | None = None,
    like: Loss | None = None,
    device: torch.device | None = None,
) -> Loss:
    """Bind a game's loss to its arguments.

    With a ``player``, only that one's loss is needed. The autocast setting is taken from ``like``, or else from the
    caller.
    """
    function = game.loss
    several = any(map(isinstance, batch, repeat(Microbatches)))
    if several and len(batch) > 1:
        raise CurvganError("Microbatches holds all of the loss's arguments. Pass it alone, and shared ones by keyword.")
    if player is not None and isinstance(function, SeparateLosses):
        function = SeparateLosses({p: f if p == player else _no_loss for p, f in function.functions.items()})
    cast = like.autocast if like else _autocast_dtype(game, device)
    extent = partial(_extent_of, batch, keywords)
    if not several:
        return Loss([partial(function, *batch, **keywords)], False, cast, (1.0,), extent)
    calls = [partial(function, *part, **keywords) for part in batch[0].batches]
    heaviest = max(batch[0].weights)
    return Loss(calls, True, cast, [weight / heaviest for weight in batch[0].weights], extent)


def _autocast_dtype(game: GameDefinition, device: torch.device | None) -> torch.dtype | None:
    if not is_any_autocast_on():
        return None
    kind = (device or game.members.device()).type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _no_loss(*_: object, **__: object) -> None:
    return None
