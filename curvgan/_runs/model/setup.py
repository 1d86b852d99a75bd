"""What a training run needs."""

import random
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._core.types import Batch
from curvgan._game.game import Game
from curvgan._runs.model.kept_state import KeptState


@dataclass
class Setup:
    """Everything that ``train`` needs to train a model of your own.

    Args:
        game: The players and their loss.
        batches: A function without arguments that returns the next batch, or an iterable of batches such as a
            ``DataLoader``, which is restarted when it ends. A batch holds the loss's arguments. Its tensors are moved
            to the game's device, and under ``torchrun`` each rank keeps its share of their rows.
        sample: A function that returns images in [-1, 1], or points in the plane. It is used for pictures and scores,
            and every picture is drawn from the same random state.
        sharded: Whether the batches already hold only this rank's share.
        score: A function that returns a number to minimise, such as the distance from a known solution. ``curvgan
            score`` and ``compare`` use it in place of KID.
        state: Anything besides the players that lasts from step to step, by name: tensors, modules, random generators,
            objects with a ``state_dict``, and numbers that live in this dict or in an object. Checkpoints and snapshots
            store it, and it is loaded in place.

    Examples:
        >>> def batches():
        ...     return curvgan.data.mixture("ring", 64), torch.randn(64, 16)
        >>> setup = curvgan.Setup(game, batches, sample=lambda: G(torch.randn(256, 16)))
        >>> run = curvgan.train(setup, steps=10, quiet=True)
    """

    game: Game
    batches: Callable[[], Any] | Iterable[Any]
    sample: Callable[[], Tensor] | None = None
    _: KW_ONLY
    sharded: bool = False
    score: Callable[[], float | Tensor] | None = None
    state: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.game, Game):
            raise CurvganError(f"Setup's game is a {type(self.game).__name__}. Pass a curvgan.Game.")
        if isinstance(self.batches, Tensor) or not (callable(self.batches) or isinstance(self.batches, Iterable)):
            raise CurvganError("Setup's batches must be a function that returns a batch, or an iterable of batches.")
        if not isinstance(self.state, dict) or not all(isinstance(name, str) for name in self.state):
            raise CurvganError(
                "Setup's state must be a dict by names, such as {'path_length': mean, 'augment': module}."
            )
        for name, function in (("sample", self.sample), ("score", self.score)):
            if function is not None and not callable(function):
                raise CurvganError(f"Setup's {name} must be a function without arguments, or None.")

    def kept_state(self) -> KeptState:
        return KeptState(self.state, list(self.game.members.values()), self.game.members.device())

    def keywords_at(self, step: int) -> dict[str, Any]:
        # These are the keyword arguments that the loss gets at this step. Only the built-in models have any.
        return {}


def as_batch(value: object) -> Batch:
    return tuple(value) if isinstance(value, tuple | list) else () if value is None else (value,)


def seed_everything(*keys: int) -> None:
    seed = int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would take a millisecond.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)
