"""A *trial* is one run of a comparison. Its folder is an ordinary run's, with the scores in ``trial.json``."""

import dataclasses
import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from curvgan._core import plots
from curvgan._core.errors import CurvganError, CurvganWarning, NotFiniteError, UsageError
from curvgan._core.files import write_atomically
from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._core.ranks import Ranks
from curvgan._runs.comparison.measures import SLICED, Measurer, Ranking
from curvgan._runs.comparison.origin import Origin
from curvgan._runs.comparison.shown import keep_for_the_figure
from curvgan._runs.loop.resuming import Gap, gap_to, resume, rounding_of
from curvgan._runs.loop.stepping import Keeper, advance_until
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.loop.training import write_picture
from curvgan._runs.model.setup import seed_everything
from curvgan._runs.model.standing import left_as_found
from curvgan._runs.recipes.building import built_for_a_run, copied_function, device_named
from curvgan._runs.recipes.defaults import expect_loose_solves
from curvgan._runs.results.run import Run
from curvgan._runs.scores.features import BUILT_IN
from curvgan._runs.settings.fields import METHOD_FLAGS, Settings, as_stored
from curvgan._runs.sources.objects import Given
from curvgan._runs.sources.user_files import file_of
from curvgan._runs.store.folder import RunFolder
from curvgan._runs.store.formats import read_whole
from curvgan._runs.store.witness import WITNESSED_STEPS
from curvgan.measure import Clock

FORMAT_VERSION = 2
SAVE_SECONDS = 20


class Rules(NamedTuple):
    """The budget and the scoring that all trials share. Exactly one of ``seconds`` and ``steps`` is set."""

    seconds: float | None
    steps: int | None
    evaluations: int
    features: str | Given
    samples: int
    rank_by: Ranking = "auto"

    def measurer(self) -> Measurer:
        features = self.features.target if isinstance(self.features, Given) else self.features
        return Measurer(features, self.samples, self.rank_by)


class Trial(NamedTuple):
    """One run of a comparison.

    Attributes:
        method: The words that would ask for it in a command, with those of its place in the grid.
        name: What tables call the method. It is no part of the plan, so it may change.
        options: Its place in the grid, without the learning rate.
    """

    method: str
    settings: Settings
    rules: Rules
    path: Path
    origin: Origin
    name: str
    options: Mapping[str, object]

    @property
    def file(self) -> Path:
        return self.path / "trial.json"

    def plan(self) -> dict[str, object]:
        """Return what identifies this trial. Two trials with the same plan are the same trial."""
        plan = {"method": self.method, **as_stored(self.settings), **self.rules._asdict()}
        return json.loads(json.dumps(plan | {"features": str(self.rules.features)}))

    def stored(self) -> dict[str, object] | None:
        if not self.file.exists():
            if RunFolder(self.path).own_files():
                raise UsageError(f"{self.path} holds a run that is not of a comparison. Choose another {flag('out')}.")
            return None
        try:
            record = json.loads(self.file.read_bytes())
            version = record["format_version"]
            plan = {"rank_by": "kid", "in_turns": False, **record["plan"]}
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.file} is damaged. Delete its folder, and that run is made again.") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise UsageError(f"{self.file} has format version {version!r}, which needs a later curvgan. Upgrade it.")
        for point in record["curve"]:  # Earlier releases had this name for the same measure.
            point["measure"] = point["measure"].replace("on pixels features", "on raw values")
        if self.rules.rank_by == "sliced" and all("sliced_distance" in point for point in record["curve"]):
            record["curve"] = [own | {"measure": SLICED, "score": own["sliced_distance"]} for own in record["curve"]]
            plan["rank_by"] = "sliced"
        for key in (key for key, value in self.plan().items() if plan.get(key, value) != value):
            cause = f"{key} {plan[key]}, not {self.plan()[key]}"
            raise UsageError(
                f"The run in {self.path} was made with {cause}. Undo that, or choose another {flag('out')}."
            )
        return record

    def changes_since(self, record: Mapping[str, Any]) -> list[str]:
        """List what has changed, of the things that the stored trial depended on."""
        if record["format_version"] == 1:
            return self._changes_since_format_1(record)
        earlier = Origin(record["data"], record["start"], record["code"], record.get("features"))
        return self.origin.changes_since(earlier, self.settings, self.rules.features)

    def _changes_since_format_1(self, record: Mapping[str, Any]) -> list[str]:
        """Format 1 has one digest for the data and the files that the flags name, and none for what those import."""
        files = [file for spec in (self.settings.model, self.settings.optimizer) if (file := file_of(spec))]
        joint = hashlib.blake2b(repr([self.origin.data, *map(Path.read_bytes, files)]).encode(), digest_size=16)
        changes = [] if record["plan"]["files"] == joint.hexdigest() else [" or ".join(["the data", *map(str, files)])]
        features = str(self.rules.features)
        is_pretrained = features not in BUILT_IN and features in str(record["curve"][:1])
        return changes + [f"the way in which {features} sees images"] * is_pretrained

    def write(self, record: Mapping[str, object]) -> None:
        """Store the record in the current format. The caller must have checked that ``changes_since`` is empty."""
        origin = self.origin.with_live_code(self.settings, self.rules.features)._asdict()
        text = json.dumps({**record, "format_version": FORMAT_VERSION, "plan": self.plan(), **origin}, indent=1)
        write_atomically(self.file, lambda file: file.write(text.encode()))

    def discard(self) -> None:
        """Delete the trial's files. The record goes last, so that after a kill the trial is still known to be stale."""
        folder = RunFolder(self.path)
        with folder.locked():
            for file in (*folder.own_files(), *filter(Path.exists, [folder.points]), self.file):
                file.unlink()


def stored_ranking(folder: Path) -> Ranking | None:
    """Return the score by which the first trial of the comparison in this folder is ranked, if there is one."""
    for file in sorted(folder.glob("*/*/trial.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):  # Trial.stored reports a damaged file.
            return {"rank_by": "kid", **json.loads(file.read_bytes())["plan"]}["rank_by"]
    return None


@contextmanager
def trainer_for(settings: Settings, function: Callable[..., object] | None = None) -> Iterator[Trainer]:
    """Build a trial's trainer.

    A model from a file is built anew each time. A model that was given as an object may share its networks between
    trials, so their state is put back afterwards.
    """
    seed_everything(settings.seed)
    built = built_for_a_run(settings, Ranks(device_named(settings.device), enabled=False), function)
    with left_as_found(built.setup) if "model" in settings.given_objects else nullcontext():
        yield Trainer(*built)


def require_equal_starts(settings: Settings) -> None:
    """Refuse a model that was given as an object, if one trial would leave something in it for the next.

    That is found out on a copy, by beginning the same plain run twice.
    """
    function = copied_function(settings)
    plain: dict[str, Any] = dict.fromkeys((*METHOD_FLAGS, "options")) | {"optimizer": "simultaneous"}
    settings = dataclasses.replace(settings, compile=False, backend="fast", **plain)
    outcomes = []
    gap = None
    # Any error of the model's is left for its trials to report.
    with warnings.catch_warnings(action="ignore", category=CurvganWarning), suppress(Exception):
        with trainer_for(settings, function) as trainer:
            for _ in range(WITNESSED_STEPS):
                trainer.advance()
                outcomes.append(trainer.outcome)
        with trainer_for(settings, function) as trainer:
            gap = gap_to(outcomes, trainer, rounding_of(trainer))
    if gap is Gap.LOSSES:
        raise CurvganError(
            "The loss carries something from step to step that one run would leave to the next. Create it inside the "
            "model's function, or give it to Setup, as in Setup(game, batches, state={'name': it})."
        )


def run_trial(trial: Trial) -> dict[str, object]:
    """Run a trial, going on from whatever is stored. One that has diverged is over, and one that raised is retried."""
    folder = RunFolder(trial.path)
    with folder.locked(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", CurvganWarning)
        expect_loose_solves(trial.settings)
        record: Any = trial.stored() or {"curve": [], "warnings": [], "status": None}

        def save() -> None:
            record["warnings"] = list(dict.fromkeys([*record["warnings"], *(str(w.message) for w in caught)]))
            trial.write(record)

        if record["status"] in (None, "error"):
            record |= {"status": None, "error": None}
            save()
            try:
                with trainer_for(trial.settings) as trainer:
                    record["status"] = _train(trial, trainer, record["curve"], save)
            except Exception as error:
                has_diverged = isinstance(error, NotFiniteError) or isinstance(error.__cause__, NotFiniteError)
                text = str(error) if isinstance(error, CurvganError) else f"{type(error).__name__}: {error}"
                record |= {"status": "diverged" if has_diverged else "error", "error": text}
            trial = trial._replace(origin=trial.origin.without_outputs(trial.settings))
            save()
    return record


def _train(trial: Trial, trainer: Trainer, curve: list[dict[str, Any]], save: Callable[[], None]) -> str:
    folder = RunFolder(trial.path)
    rules = trial.rules
    planned = trial.origin.without_outputs(trial.settings)
    if changes := Origin.of(trainer, rules.features).changes_since(planned, trial.settings, rules.features):
        raise CurvganError(f"{', '.join(changes)} changed while the comparison ran. Run it again.")
    if folder.checkpoint.exists():
        state = read_whole(folder.checkpoint)
        resume(trainer, state, is_exact=state["step"] > 0)
    else:
        trainer.start_from_stored()
    keeper = _TrialKeeper(trainer, folder, rules, save)
    measurer = rules.measurer()
    curve[:] = [point for point in curve if point["step"] <= trainer.step]
    # Code is traced and generated during a loss's first uses. That is paid once, whatever the length of a run, so those
    # steps are not timed.
    compiles = trainer.settings.compile or trainer.settings.backend == "compiled"
    first_timed = trainer.step + (2 * trainer.settings.penalty_every + 1) * compiles
    keeper.save()
    for stage in range(len(curve), rules.evaluations + 1):
        advance_until(partial(_has_done, stage / rules.evaluations, trainer, rules), trainer, keeper, first_timed)
        scores = measurer(Run.of(trainer, folder), trainer.setup)
        if not math.isfinite(scores["score"]):
            raise NotFiniteError(f"The score is not finite at step {trainer.step}.")
        curve.append({"step": trainer.step, "seconds": trainer.seconds, **scores})
    keeper.save()
    if plots.is_drawable(samples := trainer.sample()):
        write_picture(folder.sample_at(trainer.step), torch.as_tensor(samples))
        keep_for_the_figure(Run.of(trainer, folder), torch.as_tensor(samples))
    return next(iter(keeper.health.faults()), "finished")


def _has_done(share: float, trainer: Trainer, rules: Rules) -> bool:
    return share <= (trainer.seconds / rules.seconds if rules.seconds else trainer.step / (rules.steps or 1))


class _TrialKeeper(Keeper):
    """Saves by the clock, and the trial's scores with each checkpoint."""

    def __init__(self, trainer: Trainer, folder: RunFolder, rules: Rules, save_scores: Callable[[], None]) -> None:
        super().__init__(trainer, folder)
        self._rules = rules
        self._save_scores = save_scores

    def keep(self, record: Metrics) -> None:
        super().keep(record)
        if self._since_saving.elapsed_ms() > 1e3 * SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._save_scores()  # These go first, since a resume drops scores that are newer than the checkpoint.
        self.trainer.settings.steps = self._rules.steps or max(self.trainer.step, 1)
        super().save()
        self.folder.write_settings(self.trainer.settings)
        self._since_saving = Clock()
