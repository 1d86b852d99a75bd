"""``curvgan train``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from curvgan._cli import extra_flags
from curvgan._runs.launch import Launch
from curvgan._runs.options.asked import Asked, Flags
from curvgan._runs.recipes.optimizers import NAMES
from curvgan._runs.settings.fields import FIELDS, Settings

INTERRUPTED = 130


@dataclass(kw_only=True)
class Train(Settings):
    __doc__ = f"""Train a GAN, and keep a folder of metrics, samples and a checkpoint.

    The optimizers are {", ".join(NAMES)}. The first three are the alternating baseline with that base.

    On the built-in images and games, each method's recipe takes the place of the defaults below. The run prints it."""

    out: Path = Path("runs/default")
    """The run's folder."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue the run in --out. Its other flags need not be repeated, and --steps may grow."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the run in --out, once the new one has taken a step."""
    new_data: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --resume, go on although the data has changed."""
    new_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --resume, go on although your model's or optimizer's files have been edited."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and of white, where the data's range is not obvious."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    options: tyro.conf.Suppress[dict[str, Any] | None] = None
    model_options: tyro.conf.Suppress[dict[str, Any] | None] = None
    classes: tyro.conf.Suppress[int | None] = None
    class_names: tyro.conf.Suppress[tuple[str, ...] | None] = None
    class_counts: tyro.conf.Suppress[tuple[int, ...] | None] = None
    withheld_flags: tyro.conf.Suppress[tuple[str, ...]] = ()
    given_objects: tyro.conf.Suppress[Mapping[str, Any]] = field(default_factory=dict)
    typed: tyro.conf.Suppress[Sequence[str]] = ()
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # These are the flags that the optimizer or the model may declare.

    @classmethod
    def parsed(cls, words: Sequence[str]) -> "Train":
        command, unknown = tyro.cli(cls, prog="curvgan train", args=words, return_unknown_args=True)
        command.typed = words
        command.unknown = unknown
        return command

    def asked(self) -> Asked:
        typed = extra_flags.typed_names(self.typed)
        settings = {name: getattr(self, name) for name in typed & FIELDS}
        return Asked(settings, flags=Flags(typed, partial(extra_flags.parse, self.unknown)))

    def run(self) -> int:
        run = Launch(
            asked=self.asked(),
            out=self.out,
            resume=self.resume,
            overwrite=self.overwrite,
            new_data=self.new_data,
            new_code=self.new_code,
        ).run()
        return 0 if run.step >= run.settings.steps else INTERRUPTED
