"""The flags that the commands on one game share, and the game that they describe."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from curvgan._cli.usage import blamed_on_flags, device_named, require_positive, require_writable
from curvgan._errors import UsageError
from curvgan._game.game import Game
from curvgan._ranks import Ranks
from curvgan._training import user_files
from curvgan._training.builtin import MODELS, builtin_game, builtin_setup, refuse_unused
from curvgan._training.folder import RunFolder, read_checkpoint, settings_from
from curvgan._training.settings import Settings
from curvgan._training.setup import BatchStream, Setup, seed_everything
from curvgan._training.trainer import load_weights
from curvgan.data._sample import SAMPLE_SIZE
from curvgan.measure import environment


def setup_for(settings: Settings, ranks: Ranks) -> Setup:
    device = device_named(settings.device)
    seed_everything(settings.seed)
    if settings.model is None or settings.model in MODELS:
        with blamed_on_flags():
            return builtin_setup(settings, device, ranks)
    with blamed_on_flags():
        refuse_unused(settings, settings.model, "data", "data_b", "image_size", "channels", "width", "loss", "r1")
    function = user_files.load(*user_files.locate(settings.model, "model", MODELS))
    arguments = user_files.accepted(function, _offer(settings.batch_size, device, settings.dtype), settings.model)
    return user_files.as_setup(function(**arguments), settings.model)


def _offer(batch_size: int, device: torch.device, dtype: str) -> dict[str, Any]:
    return {"batch_size": batch_size, "device": device, "dtype": getattr(torch, dtype)}


@dataclass(kw_only=True)
class GameOptions:
    model: str = "dcgan"
    """dcgan, dcgan-plain, small, cyclegan, mlp, or path/to/file.py:function for your own game."""
    checkpoint: Path | None = None
    """A run of curvgan train, or its checkpoint.pt: use its model, data and weights in place of --model."""
    batch_size: int | None = 16
    """Samples in the batch."""
    default_batch_size = 16  # where the flag is None and there is no run
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the weights and the data."""
    seed: int = 0
    """Seeds the weights and the noise."""
    json: Path | None = None
    """Also write the results to this file."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""

    def build(self) -> tuple[Game, tuple[Any, ...]]:
        game, draw = self.open()
        return game, draw()

    def open(self) -> tuple[Game, Callable[[], tuple[Any, ...]]]:
        """The game, and a function that draws its batches."""
        require_positive("--batch-size", self.batch_size)
        require_writable("--json", self.json)
        alone = Ranks(device_named(self.device), enabled=False)
        self._batch_size_used: int | None = self.batch_size
        setup = self._from_model() if self.checkpoint is None else self._from_run(self.checkpoint, alone)
        return setup.game, BatchStream(setup, self.seed, alone)

    def _from_model(self) -> Setup:
        self.batch_size = self.batch_size or self.default_batch_size
        if self.model in MODELS and self.batch_size > SAMPLE_SIZE:
            raise UsageError(f"The built-in games have {SAMPLE_SIZE} images. Use a --batch-size of at most that.")
        seed_everything(self.seed)
        function = (
            partial(builtin_game, self.model)
            if self.model in MODELS
            else user_files.load(*user_files.locate(self.model, "model", MODELS))
        )
        arguments = user_files.accepted(
            function, _offer(self.batch_size, device_named(self.device), self.dtype), self.model
        )
        self._batch_size_used = arguments.get("batch_size")
        return user_files.as_setup(function(**arguments), self.model)

    def _from_run(self, path: Path, alone: Ranks) -> Setup:
        with blamed_on_flags():
            stored = read_checkpoint(RunFolder(path).checkpoint if path.is_dir() else path)
        settings = settings_from(stored["settings"], path)
        model = None if self.model == GameOptions.model else self.model  # the run's file may have moved
        self._batch_size_used = self.batch_size or settings.batch_size
        flags: dict[str, Any] = {"batch_size": self._batch_size_used, "device": self.device, "dtype": self.dtype}
        setup = setup_for(dataclasses.replace(settings, model=model or settings.model, **flags), alone)
        load_weights(setup.game, stored["players"])
        self.model = f"{path} at step {stored['step']}"
        return setup

    def header(self, game: Game) -> dict[str, Any]:
        """What was run, read from the game itself, since a user's function may ignore the flags."""
        parameter = game.parameters()[0]
        return {
            "format_version": 1,
            "model": self.model,
            "batch_size": self._batch_size_used,
            "dtype": str(parameter.dtype).removeprefix("torch."),
            "seed": self.seed,
            "parameters": {player: sum(p.numel() for p in game.parameters(player)) for player in game.players},
            "environment": environment(parameter.device),
        }
