"""``curvgan train``."""

import dataclasses
import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import tyro
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from curvgan._cli import extra_flags
from curvgan._cli.options import setup_for
from curvgan._cli.usage import blamed_on_flags, device_named, require_backends, require_positive
from curvgan._errors import UsageError
from curvgan._ranks import Ranks
from curvgan._training import user_files
from curvgan._training.builtin import MIXTURES, MODELS
from curvgan._training.folder import RunFolder, read_checkpoint, settings_from
from curvgan._training.loop import train
from curvgan._training.optimizers import NAMES, OWN_SETTINGS, keyword_options, kind_of
from curvgan._training.settings import ADJUSTABLE, Settings
from curvgan._training.trainer import Trainer

INTERRUPTED = 130
_LINES_IN_A_LOG = 20


@dataclass(kw_only=True)
class Train(Settings):
    __doc__ = f"""Train a GAN, and keep a folder of metrics, samples and a checkpoint.

    The optimizers are {", ".join(NAMES)}. The first three are the alternating baseline with that base."""

    out: Path = Path("runs/default")
    """The run's folder."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue the run in --out. Its other flags need not be repeated, and --steps may grow."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Delete the run in --out, and start anew."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    options: tyro.conf.Suppress[dict[str, Any] | None] = None
    typed: tyro.conf.Suppress[Sequence[str]] = ()
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # the flags that the optimizer may declare

    def run(self) -> int:
        if self.resume and self.overwrite:
            raise UsageError("--resume continues a run and --overwrite deletes it. Choose one.")
        folder = RunFolder(self.out.expanduser())
        with ExitStack() as stack:
            # Every rank must learn the stored device before it can join the others.
            settings = self._resumed(folder) if self.resume else _resolved(self, self.unknown)
            ranks = stack.enter_context(_joined(device_named(settings.device)))
            with ranks.together():
                _validate(settings, ranks)
                self._require_free(folder, ranks)
                setup = setup_for(settings, ranks)
            with blamed_on_flags():
                trainer = Trainer(setup, settings)
            with ranks.together():  # only now, so that a wrong flag touches no file
                if ranks.rank == 0:
                    stack.enter_context(folder.locked())
                    self._require_free(folder, ranks)
                    for path in folder.own_files() if self.overwrite else ():
                        path.unlink()
                if self.resume and folder.checkpoint.exists():
                    trainer.load(_checkpoint_for(settings, folder))
            with _progress(trainer, shown=ranks.rank == 0) as on_step:
                finished = train(trainer, folder, on_step)
        if ranks.rank == 0:
            print(f"{'Finished' if finished else 'Stopped'} at step {trainer.step}. The run is saved in {folder.path}.")
        return 0 if finished else INTERRUPTED

    def _resumed(self, folder: RunFolder) -> Settings:
        with blamed_on_flags():
            stored = folder.read_settings()
        given, unknown = tyro.cli(Train, default=Train(**vars(stored)), args=self.typed, return_unknown_args=True)
        settings = _resolved(given, unknown)
        _require_same(settings, stored)
        return settings

    def _require_free(self, folder: RunFolder, ranks: Ranks) -> None:
        if ranks.rank == 0 and not (self.resume or self.overwrite) and folder.own_files():
            raise UsageError(
                f"{folder.path} already holds a run. Add --resume or --overwrite, or choose another --out."
            )


def _resolved(given: Settings, unknown: Sequence[str]) -> Settings:
    """With absolute paths, so that the run resumes from any folder."""
    settings = Settings(**{field.name: getattr(given, field.name) for field in dataclasses.fields(Settings)})
    if settings.model is not None and settings.model not in MODELS:
        settings.model = "{}:{}".format(*user_files.locate(settings.model, "model", MODELS))
    if settings.optimizer not in NAMES:
        settings.optimizer = "{}:{}".format(*user_files.locate(settings.optimizer, "optimizer", NAMES))
    with blamed_on_flags():
        declared = [p for p in keyword_options(kind_of(settings.optimizer)) if p.name not in OWN_SETTINGS]
    settings.options = extra_flags.parse(unknown, declared, settings.options or {}) or None
    for key in ("data", "data_b"):
        if getattr(settings, key) not in (None, "sample", *MIXTURES):
            setattr(settings, key, str(Path(getattr(settings, key)).expanduser().resolve()))
    return settings


def _require_same(settings: Settings, stored: Settings) -> None:
    now = vars(settings) | (settings.options or {})
    for key, value in (vars(stored) | (stored.options or {})).items():
        if key not in (*ADJUSTABLE, "options") and now.get(key) != value:
            raise UsageError(
                f"The run has --{key.replace('_', '-')} {value}, not {now.get(key)}. Leave that as it was to "
                "resume, or start another run in a new --out."
            )


def _checkpoint_for(settings: Settings, folder: RunFolder) -> dict[str, Any]:
    stored = read_checkpoint(folder.checkpoint)
    trained = settings_from(stored["settings"], folder.checkpoint)
    # config.json may be edited to follow files that have moved, and in nothing else.
    _require_same(
        settings, dataclasses.replace(trained, model=settings.model, data=settings.data, data_b=settings.data_b)
    )
    if stored["step"] > settings.steps:
        raise UsageError(f"The run is already at step {stored['step']}. Give a larger --steps.")
    return stored


def _validate(settings: Settings, ranks: Ranks) -> None:
    for key in ("batch_size", "steps", "image_size", "width", "critic_steps", "checkpoint_every", "sample_every"):
        require_positive(f"--{key.replace('_', '-')}", getattr(settings, key))
    require_backends([settings.backend or "auto"])
    if settings.batch_size % ranks.size:
        raise UsageError(f"--batch-size {settings.batch_size} is the total for {ranks.size} ranks. Make it a multiple.")
    if settings.ema is not None and not 0 <= settings.ema < 1:
        raise UsageError(f"--ema must be from 0 up to 1, such as 0.999, not {settings.ema}.")
    if not 0 <= settings.r1 < math.inf:
        raise UsageError(f"--r1 must be a finite number, zero or more, not {settings.r1}.")
    if settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs that package. Run: pip install tensorboard")


@contextmanager
def _joined(device: torch.device) -> Iterator[Ranks]:
    """The process group that ``torchrun`` describes, if any."""
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Ranks(device)


@contextmanager
def _progress(trainer: Trainer, *, shown: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    console, total = Console(stderr=True, markup=False, highlight=False), trainer.settings.steps
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.description}", markup=False),
    )
    with Progress(*columns, console=console, disable=not shown, refresh_per_second=2) as bar:
        task = bar.add_task("", total=total, completed=trainer.step)

        def on_step(record: Mapping[str, Any]) -> None:
            losses = "  ".join(f"{player} {loss:.3f}" for player, loss in record["losses"].items())
            bar.update(task, completed=record["step"], description=losses)
            if not console.is_terminal and record["step"] % math.ceil(total / _LINES_IN_A_LOG) == 0:
                console.print(bar.make_tasks_table(bar.tasks))

        yield on_step
