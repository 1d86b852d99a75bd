"""One run of a comparison. Its folder is an ordinary run's, with the scores in ``trial.json``."""

import dataclasses
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from curvgan import _plots
from curvgan._errors import CurvganError, CurvganWarning, NotFiniteError, UsageError
from curvgan._ranks import Ranks
from curvgan._training.building import device_named, digest_of, setup_for
from curvgan._training.folder import RunFolder, write_atomically
from curvgan._training.health import Health
from curvgan._training.loop import write_picture
from curvgan._training.recipes import expect_loose_solves
from curvgan._training.run import Run
from curvgan._training.scores import Scorer
from curvgan._training.settings import Settings
from curvgan._training.stored import read_checkpoint
from curvgan._training.trainer import Trainer

FORMAT_VERSION = 1
SAVE_SECONDS = 20


class Rules(NamedTuple):
    """What all trials share. One of ``seconds`` and ``steps`` is set."""

    seconds: float | None
    steps: int | None
    evaluations: int
    features: str
    samples: int


class Trial(NamedTuple):
    method: str
    settings: Settings
    rules: Rules
    path: Path
    origin: str = ""  # a digest of the data and of the user's files

    @property
    def file(self) -> Path:
        return self.path / "trial.json"

    def plan(self) -> dict[str, Any]:
        """Trials with the same plan are the same trial."""
        plan = {"method": self.method, **dataclasses.asdict(self.settings), **self.rules._asdict()}
        return json.loads(json.dumps(plan | {"files": self.origin}))

    def stored(self) -> dict[str, Any] | None:
        if not self.file.exists():
            if RunFolder(self.path).own_files():
                raise UsageError(f"{self.path} holds a run that is not of a comparison. Choose another --out.")
            return None
        try:
            record = json.loads(self.file.read_bytes())
            version, plan = record["format_version"], record["plan"]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.file} is damaged. Delete its folder, and that run is made again.") from error
        if version != FORMAT_VERSION:
            raise UsageError(f"{self.file} has format version {version!r}, which needs a later curvgan. Upgrade it.")
        for key in (key for key, value in self.plan().items() if plan.get(key, value) != value):
            cause = f"{key} {plan[key]}, not {self.plan()[key]}" if key != "files" else "other data or another .py file"
            raise UsageError(f"The run in {self.path} was made with {cause}. Undo that, or choose another --out.")
        return record


def trainer_for(settings: Settings) -> Trainer:
    setup = setup_for(settings, Ranks(device_named(settings.device), enabled=False))
    trainer = Trainer(setup, getattr(setup, "settings", settings))
    trainer.data = digest_of(setup, trainer.settings)
    return trainer


def run_trial(trial: Trial) -> dict[str, Any]:
    """Goes on from whatever is stored. A trial that has diverged is over; one that raised is tried again next time."""
    folder = RunFolder(trial.path)
    with folder.locked(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", CurvganWarning)
        expect_loose_solves(trial.settings)
        blank: Any = {
            "format_version": FORMAT_VERSION,
            "plan": trial.plan(),
            "curve": [],
            "warnings": [],
            "status": None,
        }
        record = trial.stored() or blank

        def save() -> None:
            record["warnings"] = list(dict.fromkeys([*record["warnings"], *(str(w.message) for w in caught)]))
            write_atomically(trial.file, lambda file: file.write(json.dumps(record, indent=1).encode()))

        if record["status"] in (None, "error"):
            record |= {"status": None, "error": None}
            save()
            try:
                record["status"] = _train(trial, folder, record["curve"], save)
            except Exception as error:
                has_diverged = isinstance(error, NotFiniteError) or isinstance(error.__cause__, NotFiniteError)
                text = str(error) if isinstance(error, CurvganError) else f"{type(error).__name__}: {error}"
                record |= {"status": "diverged" if has_diverged else "error", "error": text}
            save()
    return record


def _train(trial: Trial, folder: RunFolder, curve: list[dict[str, Any]], save: Callable[[], None]) -> str:
    trainer, rules = trainer_for(trial.settings), trial.rules
    if folder.checkpoint.exists():
        trainer.load(read_checkpoint(folder.checkpoint))
    else:
        trainer.start_from_stored()
    health, scorer = Health(trainer), Scorer(rules.features, rules.samples)
    for record in folder.cut(trainer.step):
        health.note(record)
    curve[:] = [point for point in curve if point["step"] <= trainer.step]
    # Code is traced and generated on a loss's first uses. That is paid once, whatever the length of a run.
    compiles = trainer.settings.compile or trainer.settings.backend == "compiled"
    first_timed = trainer.step + (2 * trainer.settings.penalty_every + 1) * compiles

    def checkpoint() -> float:
        save()  # first, since scores from after a checkpoint are dropped
        trainer.settings.steps = rules.steps or max(trainer.step, 1)
        folder.write_state(folder.checkpoint, trainer.state())
        folder.write_settings(trainer.settings)
        return time.monotonic()

    saved_at = checkpoint()
    for stage in range(len(curve), rules.evaluations + 1):
        while _share_done(trainer, rules) < stage / rules.evaluations:
            folder.add_metrics(record := trainer.advance(counts_time=trainer.step >= first_timed))
            health.note(record)
            saved_at = checkpoint() if time.monotonic() - saved_at > SAVE_SECONDS else saved_at
        scores = scorer(Run.of(trainer))
        if not math.isfinite(scores["score"]):
            raise NotFiniteError(f"The score is not finite at step {trainer.step}.")
        curve.append({"step": trainer.step, "seconds": trainer.seconds, **scores})
    checkpoint()
    if _plots.is_drawable(samples := trainer.sample()):
        write_picture(folder.sample_at(trainer.step), torch.as_tensor(samples))
    return next(iter(health.faults()), "finished")


def _share_done(trainer: Trainer, rules: Rules) -> float:
    return trainer.seconds / rules.seconds if rules.seconds else trainer.step / (rules.steps or 1)
