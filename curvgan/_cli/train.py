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
from curvgan._training.optimizers import NAMES
from curvgan._training.run import read_run
from curvgan._training.settings import PATHS, Settings
from curvgan._training.setup import Setup
from curvgan._training.stored import load_tensors, read_checkpoint, read_settings
from curvgan._training.trainer import Trainer
from curvgan._training.weights import load_plain, load_weights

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
    """Replace the run in --out, once the new one has taken a step."""
    new_data: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --resume, go on although the data has changed."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    options: tyro.conf.Suppress[dict[str, Any] | None] = None
    model_options: tyro.conf.Suppress[dict[str, Any] | None] = None
    conventions: tyro.conf.Suppress[int] = Settings.conventions
    typed: tyro.conf.Suppress[Sequence[str]] = ()
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # the flags that the optimizer or the model may declare

    def run(self) -> int:
        if self.resume and self.overwrite:
            raise UsageError("--resume continues a run and --overwrite deletes it. Choose one.")
        folder = RunFolder(self.out.expanduser())
        with ExitStack() as stack:
            # Every rank must learn the stored device before it can join the others.
            settings, function, source = self._resumed(folder) if self.resume else self._new()
            ranks = stack.enter_context(_joined(device_named(settings.device)))
            with ranks.together():
                validate(settings, ranks, folder.path)
                self._is_replacing(folder, ranks)
                with blamed_on_flags():
                    setup, settings, data = self._set_up(settings, function, source, ranks)
            with blamed_on_flags():
                trainer = Trainer(setup, settings)
            trainer.data = data
            with ranks.together():  # only now, so that a wrong flag touches no file
                if ranks.rank == 0:
                    stack.enter_context(folder.locked())
                replacing = self._is_replacing(folder, ranks)
                if self.resume:  # read again, since another process may have gone on until the lock was free
                    trainer.load(self._fitting(read_checkpoint(folder.checkpoint), trainer))
            del source
            with _progress(trainer, shown=ranks.rank == 0) as on_step:
                finished = train(trainer, folder, on_step, replacing=ranks.any(replacing))
        if ranks.rank == 0:
            print(f"{'Finished' if finished else 'Stopped'} at step {trainer.step}. The run is saved in {folder.path}.")
        return 0 if finished else INTERRUPTED

    def _new(self) -> tuple[Settings, Any, Any]:
        """The settings, the model's function if it is loaded, and what --init-from holds."""
        source = parent = None
        with blamed_on_flags():
            if self.init_from is not None:
                self.init_from = str(path := Path(self.init_from).expanduser().resolve())
                source = None if path.is_dir() else load_tensors(path)
                if source is None or (isinstance(source, dict) and {"format_version", "players"} <= set(source)):
                    source = read_run(path)[0]
                    parent = source["settings"]
            return *resolved(self, typed_names(self.typed), self.unknown, parent, new=True), source

    def _resumed(self, folder: RunFolder) -> tuple[Settings, Any, None]:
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
            require_same(stored, state["settings"], *PATHS)
            typed = typed_names(self.typed)
            given = {name: value for name, value in vars(self).items() if name in typed and name in vars(stored)}
            if given.get("init_from"):
                given["init_from"] = str(Path(given["init_from"]).expanduser().resolve())
            settings, function = resolved(dataclasses.replace(stored, **given), typed, self.unknown, None, new=False)
        require_same(settings, stored, *(("data", "data_b") if state["data"] else ()))
        return settings, function, None

    def _set_up(
        self, settings: Settings, function: Any, source: Any, ranks: Ranks
    ) -> tuple[Setup, Settings, str | None]:
        """Also gives the settings with the model's defaults, and the data's digest."""
        setup, notes = setup_for(settings, ranks, function), []
        if isinstance(setup, BuiltinSetup):
            settings, notes = setup.settings, [dataset.describe() for dataset in setup.datasets]
            if len(setup.datasets) == 1 and setup.datasets[0].is_own and not self.resume:
                settings = dataclasses.replace(settings, pixel_range=setup.datasets[0].images.range)
        if isinstance(source, dict) and isinstance(source.get("settings"), Settings):
            load_weights(setup.game, source["players"])
            notes.append(f"Starting from the weights of {settings.init_from} at step {source['step']}.")
        elif source is not None:
            loaded = load_plain(setup.game, source, Path(str(settings.init_from)))
            notes.append(f"Starting {' and '.join(loaded)} from {settings.init_from}.")
        for note in notes if ranks.rank == 0 else ():
            print(note, flush=True)
        return setup, settings, digest_of(setup, settings)

    def _fitting(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        if state["step"] > trainer.settings.steps:
            raise UsageError(f"The run is already at step {state['step']}. Give a larger --steps.")
        if state["data"] not in (None, trainer.data) and not self.new_data:
            raise UsageError(
                f"The data in {trainer.settings.data} is not what this run trained on: files were added, removed or "
                "changed. Put it back, or add --new-data to go on with it."
            )
        return state

    def _is_replacing(self, folder: RunFolder, ranks: Ranks) -> bool:
        if ranks.rank or self.resume or not folder.own_files():
            return False
        if not self.overwrite:
            raise UsageError(
                f"{folder.path} already holds a run. Add --resume or --overwrite, or choose another --out."
            )
        return True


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
