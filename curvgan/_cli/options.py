"""The flags that the commands on one game share, and the game that they describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro

from curvgan._cli import extra_flags
from curvgan._core.errors import UsageError
from curvgan._core.ranks import Ranks
from curvgan._core.types import Batch
from curvgan._game.game import Game
from curvgan._runs.model.setup import seed_everything
from curvgan._runs.model.stream import BatchStream
from curvgan._runs.recipes.building import basics, device_named, function_of, own_defaults
from curvgan._runs.recipes.builtin import MODELS, builtin_game
from curvgan._runs.results.loading import open_run
from curvgan._runs.results.run import Run
from curvgan._runs.settings.usage import blamed_on_flags, require_count, require_writable
from curvgan._runs.sources import user_files
from curvgan.data._sample import SAMPLE_SIZE
from curvgan.measure import environment


@dataclass(kw_only=True)
class GameOptions:
    model: str = "dcgan"
    """A built-in model of curvgan train, such as dcgan, resnet, r3gan, cyclegan or mlp, or path/to/file.py:function."""
    checkpoint: Path | None = None
    """A run of curvgan train, or its checkpoint.pt: use its model, data and weights in place of --model."""
    step: int | None = None
    """With --checkpoint, a step that --snapshot-every kept. By default the last."""
    batch_size: int | None = None
    """Samples in the batch. By default what the model's function has as its own, or else 16."""
    default_batch_size = 16
    keeps_a_runs_batch_size = False
    device: str | None = None
    """cpu, cuda or cuda:N. By default the function's own, or else cpu."""
    dtype: Literal["float32", "float64"] | None = None
    """Precision of the weights and the data. By default the function's or the run's own, or else float32."""
    seed: int = 0
    """Seeds the weights and the noise."""
    json: Path | None = None
    """Also write the results to this file."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # These are the flags that the model's function may declare.

    def build(self) -> tuple[Game, Batch]:
        game, draw = self.open()
        return game, draw()

    def open(self) -> tuple[Game, Callable[[], Batch]]:
        """Return the game, and a function that draws its batches."""
        on_images = self.checkpoint is None and self.model in MODELS and self.model != "mlp"
        if on_images and (self.batch_size or 0) > SAMPLE_SIZE:
            raise UsageError(f"The built-in games have {SAMPLE_SIZE} images. Use a --batch-size of at most that.")
        require_count("batch_size", self.batch_size)
        require_writable("--json", self.json)
        if self.checkpoint is not None:
            run = self.open_run(self.step)
            return run.game, run.batches(self.seed)
        if self.step is not None:
            raise UsageError("--step chooses among a run's snapshots. Add --checkpoint.")
        seed_everything(self.seed)
        function = partial(builtin_game, self.model) if self.model in MODELS else function_of(self.model, self.seed)
        defaults: dict[str, Any] = {"batch_size": self.default_batch_size, "device": "cpu", "dtype": "float32"}
        defaults |= own_defaults(function)
        device = device_named(self.device or defaults["device"])
        offered = basics(self.batch_size or defaults["batch_size"], device, self.dtype or defaults["dtype"])
        own = user_files.options_of(function)
        given = extra_flags.parse(self.unknown, [p for p in own if p.name != "seed"], {}) | {"seed": self.seed}
        self._label = self.model
        self._batch_size_used = user_files.accepted(function, offered).get("batch_size")
        setup = user_files.build(function, offered, given, self.model)
        return setup.game, BatchStream(setup, self.seed, Ranks(device, enabled=False))

    def open_run(self, step: int | None) -> Run:
        assert self.checkpoint is not None
        extra_flags.parse(self.unknown, [], {})
        # A --model beside --checkpoint says where the run's file has moved to.
        model = None if self.model == GameOptions.model else self.model
        batch_size = self.batch_size or (None if self.keeps_a_runs_batch_size else self.default_batch_size)
        flags = {"model": model, "batch_size": batch_size, "device": self.device or "cpu", "dtype": self.dtype}
        with blamed_on_flags():
            run = open_run(self.checkpoint, step, False, **flags)
        self._label = f"{self.checkpoint} at step {run.step}"
        self._batch_size_used = batch_size or run.settings.batch_size
        return run

    def header(self, game: Game) -> dict[str, object]:
        """Describe what was run. That is read from the game itself, since a user's function may ignore the flags."""
        parameter = game.parameters()[0]
        return {
            "format_version": 1,
            "model": self._label,
            "batch_size": self._batch_size_used,
            "dtype": str(parameter.dtype).removeprefix("torch."),
            "seed": self.seed,
            "parameters": {player: sum(p.numel() for p in game.parameters(player)) for player in game.players},
            "environment": environment(parameter.device),
        }


@dataclass(kw_only=True)
class TableOptions(GameOptions):
    csv: Path | None = None
    """Also write the table to this file."""

    def open(self) -> tuple[Game, Callable[[], Batch]]:
        require_writable("--csv", self.csv)
        return super().open()
