"""The field along the chord between two sets of weights (Berard et al. 2020)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._layout import Layout, laid_out_as
from curvgan._state.snapshot import Snapshot
from curvgan.linalg._operator import require_like
from curvgan.linalg._solvers import norm


@dataclass(frozen=True)
class PathAngle:
    """A bump in the cosine near the end means rotation around it; a change of sign alone means attraction."""

    positions: np.ndarray  # 0 at the start, 1 at the end
    cosines: np.ndarray  # between the field and the chord; 0 where the field vanishes
    norms: np.ndarray  # of the field


def weights(game: Game) -> Tensor:
    """A copy of the trainable weights, as a flat vector."""
    return torch.cat([parameter.detach().reshape(-1) for parameter in game.parameters()])


def path_angle(
    game: Game,
    start: Tensor | Iterable[Tensor],
    end: Tensor | Iterable[Tensor],
    *batch: Any,
    positions: Iterable[float] | None = None,
) -> PathAngle:
    """The field's angle with ``end - start``. The game is left as it is, and all positions see the same draws.

    Args:
        start: Flat, as ``weights(game)`` gives it, or one tensor for each trainable parameter.
        positions: Where to look. By default 25 places from 0 to 1.2.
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
