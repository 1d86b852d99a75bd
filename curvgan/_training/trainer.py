"""The state of a run in memory, and its step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._errors import CurvganError, NotFiniteError, warn
from curvgan._evaluation.state import Snapshot
from curvgan._game.game import Game
from curvgan._training.optimizers import make_optimizer, roles
from curvgan._training.settings import Settings
from curvgan._training.setup import BatchStream, Setup, seed_everything
from curvgan.measure import timed

MAX_SKIPS = 10


class Trainer:
    def __init__(self, setup: Setup, settings: Settings) -> None:
        self.setup, self.settings, self.game = setup, settings, setup.game
        self.ranks = self.game.members.ranks(self.game.distributed)
        self.game.backend = settings.backend or self.game.backend
        self._stream = BatchStream(setup, settings.seed, self.ranks)
        self._optimizer = make_optimizer(self.game, settings, self._stream)
        self._averaged = [] if settings.ema is None else self.game.parameters(roles(self.game)[0])
        self._average = [parameter.detach().clone() for parameter in self._averaged]
        self._position = self._stream.position  # after the last whole step
        self.step, self.seconds = 0, 0.0

    def advance(self) -> dict[str, Any]:
        """Take one step, passing over batches that are not finite. Returns the step's line of metrics."""
        (info, skipped), ms = timed(self._first_finite_step, self.game.parameters()[0].device)
        self.step, self.seconds, self._position = self.step + 1, self.seconds + ms / 1e3, self._stream.position
        # Early on it is a plain mean, so that the random start does not linger.
        weight = max(1 - (self.settings.ema or 0), 1 / self.step)
        for average, parameter in zip(self._average, self._averaged, strict=True):
            average.lerp_(parameter.detach(), weight)
        return {
            "step": self.step,
            "losses": {player: float(loss) for player, loss in info.losses.items()},
            **{
                key: getattr(info, key) for key in ("gradient_norms", "products", "iterations", "residual", "converged")
            },
            "skipped_batches": skipped,
            "time": self.seconds,
        }

    def _first_finite_step(self) -> tuple[Any, int]:
        for skipped in range(MAX_SKIPS):
            try:
                return self._optimizer.step(*self._stream()), skipped
            except NotFiniteError as error:
                cause = error
                warn(
                    "A batch gave a loss, gradient or step that is not finite. It is passed over; see skipped_batches."
                )
        raise CurvganError(
            f"{MAX_SKIPS} batches in a row were not finite after step {self.step}. The run is saved as it was there. "
            "Start one with a lower --lr, or find the layer with curvgan check --checkpoint."
        ) from cause

    def sample(self) -> Tensor | None:
        if self.setup.sample is None:
            return None
        with self.game.preserved(), Snapshot().substitute(self._averaged, self._average), torch.no_grad():
            seed_everything(self.settings.seed, -1)
            return self.setup.sample()

    def state(self) -> dict[str, Any]:
        paths = self.game.members.paths()
        return {
            "settings": dataclasses.asdict(self.settings),
            "step": self.step,
            "seconds": self.seconds,
            "position": self._position,
            "players": weights_of(self.game),
            "optimizer": self._optimizer.state_dict(),
            "average": {paths[p]: average for p, average in zip(self._averaged, self._average, strict=True)},
        }

    def load(self, state: Mapping[str, Any]) -> None:
        load_weights(self.game, state["players"])
        self._optimizer.load_state_dict(state["optimizer"])
        for average, stored in zip(self._average, state["average"].values(), strict=True):
            average.copy_(stored)
        self.step, self.seconds, self._position = state["step"], state["seconds"], state["position"]
        self._stream.seek(*self._position)


def weights_of(game: Game) -> dict[str, Any]:
    """A ``state_dict`` for each module, and each bare parameter itself, by path."""
    members = game.members.items()
    return {path: m.state_dict() if isinstance(m, nn.Module) else m.detach() for path, m in members}


def load_weights(game: Game, stored: Mapping[str, Any]) -> None:
    def shapes(entry: Any) -> Any:
        return (
            {key: shapes(v) for key, v in entry.items()}
            if isinstance(entry, Mapping)
            else getattr(entry, "shape", None)
        )

    if shapes(stored) != shapes(weights_of(game)):
        raise CurvganError(
            "The checkpoint is of another model than the one built now. Undo changes to the model or its data."
        )
    for path, member in game.members.items():
        if isinstance(member, nn.Module):
            member.load_state_dict(stored[path])
        else:
            member.detach().copy_(stored[path])
