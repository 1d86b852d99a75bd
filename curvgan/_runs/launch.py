"""Starts or resumes a run in its folder. All settings are checked before any file is changed."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._core.progress import counting
from curvgan._core.ranks import Ranks
from curvgan._runs.loop.resuming import resume
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.loop.training import train
from curvgan._runs.options.asked import Asked
from curvgan._runs.options.resolving import Resolved, new_settings, resumed_settings, validate
from curvgan._runs.recipes.building import built_for_a_run, device_named
from curvgan._runs.recipes.builtin import BuiltinSetup
from curvgan._runs.recipes.defaults import expect_loose_solves
from curvgan._runs.results.run import Run
from curvgan._runs.settings.fields import METHOD_FLAGS, Settings
from curvgan._runs.settings.usage import blamed_on_flags
from curvgan._runs.sources import user_files
from curvgan._runs.sources.fingerprints import changed_files, edits_since
from curvgan._runs.store.checkpoint import Checkpoint
from curvgan._runs.store.folder import RunFolder
from curvgan._runs.store.formats import read_whole


@dataclass(kw_only=True)
class Launch:
    """The fields are those of ``curvgan.train``."""

    asked: Asked
    out: Path
    resume: bool
    overwrite: bool
    new_data: bool
    new_code: bool
    quiet: bool = False

    def run(self) -> Run:
        """Train, and return the run. If it was interrupted, its step is lower than the one in its settings."""
        if self.resume and self.overwrite:
            raise UsageError(f"{flag('resume')} continues a run and {flag('overwrite')} deletes it. Choose one.")
        folder = RunFolder(self.out.expanduser())
        with ExitStack() as stack:
            # Every rank must learn the stored device before it can join the others.
            resolved = resumed_settings(self.asked, folder.current()) if self.resume else new_settings(self.asked)
            ranks = stack.enter_context(_joined(device_named(resolved.settings.device)))
            self.quiet |= ranks.rank > 0
            trainer = self._trainer(resolved, folder, ranks)
            with ranks.together():  # The folder is locked only now, so that a wrong flag changes no file.
                if ranks.rank == 0:
                    stack.enter_context(folder.locked())
                self._require_room(folder, ranks)
                # The checkpoint is read again, since another process may have trained on until the lock was free.
                state = self._fitting(read_whole(folder.current().checkpoint), trainer) if self.resume else None
            if state is not None:
                has_steps_left = state["step"] < trainer.settings.steps
                resume(trainer, state, is_exact=has_steps_left and not (self.new_data or self.new_code))
                del state
            self._say(_described(trainer.settings, resolved.function))
            expect_loose_solves(trainer.settings)
            with counting(trainer.settings.steps, trainer.step, shown=not self.quiet) as report:
                finished = train(trainer, folder, lambda own: report(own["step"], _losses(own)), is_new=not self.resume)
        self._say(f"{'Finished' if finished else 'Stopped'} at step {trainer.step}. The run is saved in {folder.path}.")
        run = Run.of(trainer, folder)
        if trainer.setup.score is not None and not self.quiet:
            self._say(f"Its score is {run.own_score():.3g}.")
        return run

    def _say(self, text: str | None) -> None:
        if text and not self.quiet:
            print(text, flush=True)

    def _trainer(self, resolved: Resolved, folder: RunFolder, ranks: Ranks) -> Trainer:
        with ranks.together():
            validate(resolved.settings, ranks.size, folder.path)
            self._require_room(folder, ranks)
            with blamed_on_flags():
                built = built_for_a_run(resolved.settings, ranks, resolved.function, resolved.file_flags)
                for dataset in built.setup.datasets if isinstance(built.setup, BuiltinSetup) and not self.quiet else ():
                    self._say(dataset.describe())
        with blamed_on_flags():
            trainer = Trainer(*built)
            with ranks.together():
                self._say(None if self.resume else trainer.start_from_stored())
        return trainer

    def _fitting(self, state: Checkpoint, trainer: Trainer) -> Checkpoint:
        if state["step"] > trainer.settings.steps:
            raise UsageError(f"The run is already at step {state['step']}. Give a larger {flag('steps')}.")
        if state["data"] not in (None, trainer.data) and not self.new_data:
            raise UsageError(
                f"The data in {trainer.settings.data} is not what this run trained on: files or labels were added, "
                "removed or changed, or an earlier curvgan read them differently (see its changelog). Restore the "
                f"data, or add {flag('new_data')} to continue with it as it is."
            )
        if (changed := changed_files(state["files"], trainer.files)) and not self.new_data:
            raise UsageError(
                f"Since this run trained, {' and '.join(changed)} has changed. Restore it, or add {flag('new_data')} "
                "to continue with it as it is."
            )
        if (edited := edits_since(state["code"], trainer.settings)) and not self.new_code:
            raise UsageError(
                f"This run trained on other code: {', '.join(edited)} changed since. Undo that, or add "
                f"{flag('new_code')} to go on with it."
            )
        if state["code"] is None and trainer.code:
            self._say("The checkpoint has no record of your code, so it is taken to be unchanged.")
        return state

    def _require_room(self, folder: RunFolder, ranks: Ranks) -> None:
        if ranks.rank == 0 and not self.resume and folder.own_files() and not self.overwrite:
            raise UsageError(
                f"{folder.path} already holds a run. Add {flag('resume')} or {flag('overwrite')}, or choose another "
                f"{flag('out')}."
            )


def _losses(record: Metrics) -> str:
    return "  ".join(f"{player} {loss:.3f}" for player, loss in record["losses"].items())


def _described(settings: Settings, function: Callable[..., object] | None) -> str:
    names = "model", "width", "loss", "r1", "r2", "lr", *METHOD_FLAGS, "batch_size", "ema", "steps"
    values = {name: getattr(settings, name) for name in names} | (settings.options or {})
    if function is not None and not user_files.accepted(function, {"batch_size": None}):
        del values["batch_size"]
    used = (f"{name} {value}" for name, value in values.items() if value is not None and (value or name not in names))
    return f"Training with {settings.optimizer}: {', '.join(used)}."


def has_several_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def _joined(device: torch.device) -> Iterator[Ranks]:
    """The process group that ``torchrun`` describes, if any."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if has_several_ranks() and not dist.is_initialized():
            # Any optimizer imports this module. Imported later, its default arguments would keep the group's threads
            # alive until the interpreter shuts down, and one that is still at work then aborts the process.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Ranks(device)
