"""``curvgan train``."""

import dataclasses
import importlib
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

from curvgan._cli.train_settings import require_same, resolved, typed_names, validate
from curvgan._cli.usage import blamed_on_flags
from curvgan._errors import UsageError
from curvgan._ranks import Ranks
from curvgan._training.building import device_named, digest_of, setup_for
from curvgan._training.builtin import BuiltinSetup
from curvgan._training.folder import RunFolder
from curvgan._training.loop import train
from curvgan._training.optimizers import NAMES, OWN_SETTINGS
from curvgan._training.reading import read_start
from curvgan._training.recipes import expect_loose_solves
from curvgan._training.run import Run
from curvgan._training.settings import FOUND, PATHS, Settings
from curvgan._training.setup import Setup
from curvgan._training.stored import read_checkpoint, read_settings
from curvgan._training.trainer import Trainer
from curvgan._training.user_files import edits_since

INTERRUPTED = 130
_LINES_IN_A_LOG = 20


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
    typed: tyro.conf.Suppress[Sequence[str]] = ()
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # the flags that the optimizer or the model may declare

    @classmethod
    def parsed(cls, words: Sequence[str]) -> "Train":
        command, unknown = tyro.cli(cls, prog="curvgan train", args=words, return_unknown_args=True)
        command.typed, command.unknown = words, unknown
        return command

    def run(self) -> int:
        if self.resume and self.overwrite:
            raise UsageError("--resume continues a run and --overwrite deletes it. Choose one.")
        folder = RunFolder(self.out.expanduser())
        with ExitStack() as stack:
            # Every rank must learn the stored device before it can join the others.
            settings, function = self._resumed(folder.current()) if self.resume else self.new_settings()
            ranks = stack.enter_context(_joined(device_named(settings.device)))
            with ranks.together():
                validate(settings, ranks.size, folder.path)
                self._require_room(folder, ranks)
                with blamed_on_flags():
                    setup, settings, data = self._set_up(settings, function, ranks)
            with blamed_on_flags():
                trainer = Trainer(setup, settings)
                with ranks.together():
                    origin = None if self.resume else trainer.start_from_stored()
            if origin and ranks.rank == 0:
                print(origin, flush=True)
            trainer.data = data
            with ranks.together():  # only now, so that a wrong flag touches no file
                if ranks.rank == 0:
                    stack.enter_context(folder.locked())
                self._require_room(folder, ranks)
                if self.resume:  # read again, since another process may have gone on until the lock was free
                    trainer.load(self._fitting(read_checkpoint(folder.current().checkpoint), trainer))
            if ranks.rank == 0:
                print(_described(trainer.settings), flush=True)
            expect_loose_solves(trainer.settings)
            with _progress(trainer, shown=ranks.rank == 0) as on_step:
                finished = train(trainer, folder, on_step, is_new=not self.resume)
        if ranks.rank == 0:
            print(f"{'Finished' if finished else 'Stopped'} at step {trainer.step}. The run is saved in {folder.path}.")
            if setup.score is not None:
                print(f"Its score is {Run.of(trainer).own_score():.3g}.")
        return 0 if finished else INTERRUPTED

    def new_settings(self) -> tuple[Settings, Any]:
        """Also the model's function, if it is loaded."""
        parent = None
        with blamed_on_flags():
            if self.init_from is not None:
                self.init_from = str(path := Path(self.init_from).expanduser().resolve())
                is_run, stored = read_start(path)
                parent = stored["settings"] if is_run else None
            return resolved(self, typed_names(self.typed), self.unknown, parent, new=True)

    def _resumed(self, folder: RunFolder) -> tuple[Settings, Any]:
        if not folder.config.is_file():
            raise UsageError(f"There is no run in {folder.path} to resume. Check --out, or leave out --resume.")
        if not folder.checkpoint.exists():
            raise UsageError(
                f"The run in {folder.path} has no checkpoint.pt, so it cannot resume. Restore that file, start another "
                "run with --init-from one of its snapshots, or start again with --overwrite."
            )
        state = read_checkpoint(folder.checkpoint)
        with blamed_on_flags():
            stored = read_settings(folder.config, state["settings"])
            # config.json may be edited to follow files that have moved, and in nothing else that shapes the run.
            require_same(stored, state["settings"], *PATHS, *FOUND)
            typed = typed_names(self.typed)
            given = {name: value for name, value in vars(self).items() if name in typed and name in vars(stored)}
            if given.get("init_from"):
                given["init_from"] = str(Path(given["init_from"]).expanduser().resolve())
            settings, function = resolved(dataclasses.replace(stored, **given), typed, self.unknown, None, new=False)
        require_same(settings, stored, *(("data", "data_b", "labels_from") if state["data"] else ()))
        return settings, function

    def _set_up(self, settings: Settings, function: Any, ranks: Ranks) -> tuple[Setup, Settings, str | None]:
        """Also gives the settings with the model's defaults, and the data's digest."""
        setup = setup_for(settings, ranks, function)
        if isinstance(setup, BuiltinSetup):
            settings = setup.settings
            for dataset in setup.datasets if ranks.rank == 0 else ():
                print(dataset.describe(), flush=True)
            settings = setup.with_what_was_read()
        return setup, settings, digest_of(setup, settings)

    def _fitting(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        if state["step"] > trainer.settings.steps:
            raise UsageError(f"The run is already at step {state['step']}. Give a larger --steps.")
        if state["data"] not in (None, trainer.data) and not self.new_data:
            raise UsageError(
                f"The data in {trainer.settings.data} is not what this run trained on: files or labels were added, "
                "removed or changed, or an earlier curvgan read them otherwise, as its changelog tells. Put it back, "
                "or add --new-data to go on with it."
            )
        if (edited := edits_since(state["code"], trainer.settings)) and not self.new_code:
            raise UsageError(
                f"This run trained on other code: {', '.join(edited)} changed since. Undo that, or add --new-code to "
                "go on with it."
            )
        if state["code"] is None and trainer.code and trainer.ranks.rank == 0:
            print("The checkpoint has no record of your code, so it is taken to be unchanged.", flush=True)
        return state

    def _require_room(self, folder: RunFolder, ranks: Ranks) -> None:
        if ranks.rank == 0 and not self.resume and folder.own_files() and not self.overwrite:
            raise UsageError(
                f"{folder.path} already holds a run. Add --resume or --overwrite, or choose another --out."
            )


def _described(settings: Settings) -> str:
    names = "model", "width", "loss", "r1", "r2", "lr", *OWN_SETTINGS, "batch_size", "ema", "steps"
    values = {name: getattr(settings, name) for name in names} | (settings.options or {})
    used = (f"{name} {value}" for name, value in values.items() if value is not None and (value or name not in names))
    return f"Training with {settings.optimizer}: {', '.join(used)}."


@contextmanager
def _joined(device: torch.device) -> Iterator[Ranks]:
    """The process group that ``torchrun`` describes, if any."""
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # Any optimizer imports this module. Imported later, its default arguments would keep the group's threads
            # alive until the interpreter shuts down, and one that is still at work then aborts the process.
            importlib.import_module("torch.distributed.nn")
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
