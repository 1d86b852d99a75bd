"""The field along the chord between two sets of weights (Berard et al. 2020)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER
from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan._torch.layout import Layout, laid_out_as
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.linalg._operator import require_like
from curvgan.linalg._solvers import norm


@dataclass(frozen=True)
class PathAngle:
    """The field along a straight line between two sets of weights, as ``analysis.path_angle`` returns it.

    A bump in the cosine near the end means that the field rotates around that point. A change of sign without a bump
    means that the point attracts.

    Attributes:
        positions: The places on the line, where 0 is the start and 1 is the end.
        cosines: The cosine between the field and the line at each place. It is 0 where the field vanishes.
        norms: The field's length at each place.

    Examples:
        >>> start = curvgan.analysis.weights(game)
        >>> angle = curvgan.analysis.path_angle(game, start, start + 0.01, real, z)
        >>> strongest = angle.positions[angle.norms.argmax()]
    """

    positions: np.ndarray
    cosines: np.ndarray
    norms: np.ndarray


def weights(game: Game) -> Tensor:
    """Copy a game's trainable weights.

    Args:
        game: The game.

    Returns:
        A flat vector, in the order of ``game.parameters()``.

    Examples:
        >>> start = curvgan.analysis.weights(game)
    """
    return torch.cat([parameter.detach().reshape(-1) for parameter in game.parameters()])


def path_angle(
    game: Game,
    start: Tensor | Iterable[Tensor],
    end: Tensor | Iterable[Tensor],
    *batch: object,
    positions: Iterable[float] | None = None,
) -> PathAngle:
    """Measure the angle between the field and the line from ``start`` to ``end`` (Berard et al. 2020).

    The game is left unchanged, and the loss draws the same random numbers at every position.

    Args:
        game: The game.
        start: A flat vector, as from ``weights(game)``, or one tensor for each trainable parameter.
        end: The other end of the line, in the same form.
        *batch: The arguments of the loss.
        positions: Where to measure, with 0 at the start and 1 at the end. The default is 25 places from 0 to 1.2.

    Returns:
        The cosine and the field's length at each position.

    Examples:
        >>> start = curvgan.analysis.weights(game)
        >>> cosines = curvgan.analysis.path_angle(game, start, start + 0.01, real, z).cosines
    """
    layout = game.members.layout()
    origin = _flat(start, "start", layout)
    target = _flat(end, "end", layout)
    length = norm(target - origin)
    if not 0 < length < np.inf:
        raise CurvganError("start and end are equal or not finite. Take copies, as analysis.weights(game) does.")
    places = np.linspace(0, 1.2, 25) if positions is None else np.array(list(positions), dtype=float)
    cosines = np.zeros_like(places)
    norms = np.zeros_like(places)
    for number, place in enumerate(places):
        pieces = layout.split(torch.lerp(origin, target, place), layout.players).values()
        values = [laid_out_as(p, piece) for p, piece in zip(layout.parameters, pieces, strict=True)]
        with (
            game.preserved(),
            Snapshot().substitute(layout.parameters, values),
            game.linearize(*batch, backend=FIRST_ORDER) as point,
        ):
            field = point.field()
        norms[number] = norm(field)
        cosines[number] = float(field / (norms[number] or 1) @ ((target - origin) / length))
    return PathAngle(places, cosines, norms)


def _flat(given: Tensor | Iterable[Tensor], name: str, layout: Layout) -> Tensor:
    parts = [given] if isinstance(given, Tensor) else list(given)
    for part in parts:
        require_like(part, name, layout.dtype, layout.device)
    count = sum(part.numel() for part in parts)
    needed = layout.size(layout.players)
    if count != needed:
        raise CurvganError(f"{name} has {count:,} numbers, but the game trains {needed:,}. Use analysis.weights(game).")
    return torch.cat([part.detach().reshape(-1) for part in parts])
