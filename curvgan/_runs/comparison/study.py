"""Plans a comparison's trials, runs those that are left, and writes the table."""

import dataclasses
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from curvgan._core.errors import CurvganError, UsageError, first_line
from curvgan._core.files import write_atomically
from curvgan._core.flags import flag
from curvgan._runs.comparison.grid import MAX_RUNS, Contestant, Place, axes_of, count_of, places_in
from curvgan._runs.comparison.jobs import run_jobs
from curvgan._runs.comparison.measures import Ranking
from curvgan._runs.comparison.origin import Origin
from curvgan._runs.comparison.report import FIGURES, Comparison
from curvgan._runs.comparison.summary import summarise
from curvgan._runs.comparison.trials import Rules, Trial, require_equal_starts, run_trial, stored_ranking, trainer_for
from curvgan._runs.options.resolving import new_settings, validate
from curvgan._runs.results.run import Run
from curvgan._runs.settings.fields import MODEL_FLAGS, Settings
from curvgan._runs.settings.usage import blamed_on_flags, require_count, require_writable
from curvgan._runs.sources.objects import Given, holds_its_players
from curvgan._runs.store.folder import RunFolder
from curvgan.measure import environment

FORMAT_VERSION = 2
_REPORTS = "compare.json", "table.txt", "table.csv", *(f"{n}.{end}" for n in FIGURES for end in ("png", "pdf", "svg"))
Record = dict[str, Any]


class _Vetted(NamedTuple):
    """A method that is known to run at one place in the grid, with the learning rates to run it at."""

    method: Contestant
    place: Place
    rates: Sequence[float]
    settings: Settings
    origin: Origin


@dataclass(kw_only=True)
class Study:
    """One call of ``curvgan.compare``, whose arguments are the fields."""

    methods: Sequence[Contestant]
    grid: Mapping[str, Iterable[object]]
    rates: Iterable[float]
    seeds: int | Iterable[int]
    seconds: float | None
    steps: int | None
    jobs: int
    evaluations: int
    features: str | Given
    count: int
    rank_by: Ranking
    threshold: float | None
    redo: bool
    out: Path
    quiet: bool = False
    # For each model, this holds the name of a method that uses it, and the name of its score.
    _measures: dict[str, tuple[str, str]] = field(default_factory=dict)
    _shares_players: bool = False
    _device: torch.device = field(init=False)

    def run(self) -> Comparison:
        self.out = self.out.expanduser()
        trials = self._trials()
        threads = max(torch.get_num_threads() // max(self.jobs, 1), 1)
        records = self._usable_records(trials)
        left = [place for place, record in enumerate(records) if not record or record["status"] in (None, "error")]
        self._say(f"{len(trials) - len(left)} of {len(trials)} runs are done already.")
        waiting = [trials[place] for place in left]
        results = run_jobs(run_trial, waiting, self.jobs, threads=threads, quiet=self.quiet, needs_the_script=False)
        for place, record in zip(left, results, strict=True):
            records[place] = record
        summary = {
            "format_version": FORMAT_VERSION,
            "environment": environment(self._device) | {"threads": threads},
            "same_start": self._shares_players,
            **summarise(trials, [record for record in records if record], self.threshold),
        }
        text = json.dumps(summary, indent=1)
        comparison = Comparison(self.out, json.loads(text), {trial.path: trial.settings for trial in trials})
        write_atomically(self.out / "compare.json", lambda file: file.write(text.encode()))
        write_atomically(self.out / "table.txt", lambda file: file.write(f"{comparison.text(width=160)}\n".encode()))
        comparison.to_csv(self.out / "table.csv")
        return comparison

    def _say(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)

    def _usable_records(self, trials: Sequence[Trial]) -> list[Record | None]:
        """Return each trial's stored record, or ``None`` if it starts anew.

        A trial whose code or data has changed needs ``redo`` for that, unless it had ended in an error.
        """
        records = {trial.path: trial.stored() for trial in trials}
        changes = {trial.path: trial.changes_since(own) for trial in trials if (own := records[trial.path])}
        stale = [trial for trial in trials if changes.get(trial.path)]
        costly = [trial for trial in stale if (own := records[trial.path]) and own["status"] != "error"]
        if costly and not self.redo:
            causes = list(dict.fromkeys(change for trial in costly for change in changes[trial.path]))
            names = dict.fromkeys(trial.name for trial in costly)
            raise UsageError(
                f"{', '.join(causes[:8])} changed since {len(costly)} of these {len(trials)} runs were made: those of "
                f"{', '.join(names)}. Add {flag('redo')} to make those again, or undo the change, or choose another "
                f"{flag('out')}."
            )
        self._claim_folder()
        for trial in trials:
            if changes.get(trial.path):
                trial.discard()
                records[trial.path] = None
            elif (own := records[trial.path]) and "code" not in own and trial.origin.code:
                self._say(f"{trial.file} has no record of imported files, so those are taken to be unchanged.")
                trial.write(own)
        return list(records.values())

    def _trials(self) -> list[Trial]:
        """Check all arguments, and list the trials.

        They go seed by seed, so that a drift in the machine's speed affects all methods alike.
        """
        rules = self._rules()
        seeds = self._seeds()
        for kind in ("name", "words"):
            for text, count in Counter(getattr(method, kind) for method in self.methods).items():
                if count > 1:
                    raise UsageError(f"Two methods are both {text}. Leave one out, or give each a name of its own.")
        all_axes = axes_of(self.methods, self._whole_grid())
        if not 1 <= (count := len(seeds) * sum(map(count_of, all_axes))) <= MAX_RUNS:
            raise UsageError(
                f"That makes {count:,} runs. Give {flag('methods')}, {flag('grid')} and {flag('seeds')} for 1 to "
                f"{MAX_RUNS:,}."
            )
        vetted = [
            self._vetted(method, place, axes.get("lr", []), rules)
            for method, axes in zip(self.methods, all_axes, strict=True)
            for place in places_in(axes)
        ]
        self._require_one_measure()
        trials = [self._trial(own, rate, seed, rules) for seed in seeds for own in vetted for rate in own.rates]
        if len({trial.path for trial in trials}) < len(trials):
            raise UsageError(
                f"One combination of values in {flag('grid')} is also a method of its own, so two runs are the same. "
                "Leave one out."
            )
        if self.jobs > 1:
            self._require_portable(vetted)
        return trials

    def _trial(self, vetted: _Vetted, rate: float, seed: int, rules: Rules) -> Trial:
        words = vetted.method.words_at(vetted.place)
        folder = re.sub(r"[^a-z0-9.]+", "-", words.lower())[-48:].strip("-.")
        folder += "" if folder == words else f"-{hashlib.blake2b(words.encode(), digest_size=3).hexdigest()}"
        settings = dataclasses.replace(vetted.settings, lr=rate, seed=seed)
        path = self.out / folder / f"lr{rate!r}-seed{seed}"
        options = {name: own.name if isinstance(own, Given) else own for name, own in vetted.place.items()}
        return Trial(words, settings, rules, path, vetted.origin, vetted.method.name, options)

    def _whole_grid(self) -> Mapping[str, Iterable[object]]:
        if not isinstance(self.grid, Mapping):
            raise UsageError(f"{flag('grid')} must be a dict of lists, such as {{'lr': [1e-3, 3e-3]}}.")
        rates = list(islice(self.rates, MAX_RUNS + 1)) if isinstance(self.rates, Iterable) else [self.rates]
        if rates and "lr" in self.grid:
            raise UsageError(f"{flag('rates')} is the same as lr in {flag('grid')}. Give one of them.")
        return {**self.grid, "lr": rates} if rates else self.grid

    def _seeds(self) -> Sequence[int]:
        if isinstance(self.seeds, Integral):
            return range(self.seeds)
        seeds: list[Any] = list(islice(self.seeds, MAX_RUNS + 1)) if isinstance(self.seeds, Iterable) else [None]
        if not all(isinstance(seed, Integral) for seed in seeds):
            raise UsageError(f"{flag('seeds')} must be a count or a list of integers, not {self.seeds!r}.")
        return list(dict.fromkeys(map(int, seeds)))

    def _rules(self) -> Rules:
        if self.seconds is not None and self.steps is not None:
            raise UsageError(
                f"{flag('seconds')} compares at equal time, and {flag('steps')} at equal steps. Choose one."
            )
        for name in ("steps", "jobs", "evaluations"):
            require_count(name, getattr(self, name))
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise UsageError(f"{flag('threshold')} must be a finite number, not {self.threshold}.")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise UsageError(f"{flag('seconds')} must be a finite number above zero, not {self.seconds}.")
        seconds = None if self.steps else float(self.seconds or 60)
        evaluations = min(self.evaluations, self.steps or self.evaluations)
        return Rules(seconds, self.steps, evaluations, self.features, self.count, self._ranking())

    def _ranking(self) -> Ranking:
        """Return the score that counts. Unless one is named, a comparison that has begun keeps its own."""
        stored = stored_ranking(self.out) if self.rank_by == "auto" else None
        if stored not in (None, "auto"):
            self._say(
                f"This comparison began with {flag('rank_by')} {stored}, and goes on with it. Name another to change "
                "it."
            )
        return stored or self.rank_by

    def _vetted(self, method: Contestant, place: Place, rates: Sequence[float], rules: Rules) -> _Vetted:
        """Build the trainer once, and score each model once while it is untrained, so that mistakes show early."""
        first_rate = {"lr": rates[0]} if rates else {}  # With a rate given, no recipe gives a player a rate of its own.
        try:
            settings = validate(new_settings(method.asked_at(place | first_rate)).settings, 1, self.out)
            model = repr([getattr(settings, key) for key in ("model", "model_options", *MODEL_FLAGS)])
            if "model" in settings.given_objects and model not in self._measures:
                require_equal_starts(settings)
            with trainer_for(settings) as trainer:
                origin = Origin.of(trainer, rules.features)
                self._shares_players |= holds_its_players(trainer.settings, trainer.game)
                self._device = trainer.game.members.device()
                trainer.start_from_stored()
                if model not in self._measures:
                    point = rules.measurer()(Run.of(trainer, RunFolder(self.out)), trainer.setup)
                    self._measures[model] = method.name, point["measure"]
        except CurvganError as error:
            raise UsageError(f"For {method.name}: {error}") from error
        completed = dataclasses.replace(settings, model=trainer.settings.model, loss=trainer.settings.loss)
        return _Vetted(method, place, rates or [settings.lr], completed, origin)

    def _require_one_measure(self) -> None:
        names = {measure: name for name, measure in self._measures.values()}
        if len(names) > 1:
            raise UsageError(
                f"These would be scored in different ways, and cannot share a table. "
                f"{' '.join(f'For {name}: {measure}.' for measure, name in names.items())} Compare them apart, "
                "or give their models the same score."
            )

    def _require_portable(self, vetted: Sequence[_Vetted]) -> None:
        if self._shares_players:
            raise UsageError(
                "The networks were built outside the model's function, so other processes cannot build them. Build "
                f"them inside a function that returns the Setup, or leave out {flag('jobs')}."
            )
        for given in {self.features, *(part for own in vetted for part in own.settings.given_objects.values())}:
            try:
                cloudpickle.dumps(given)
            except Exception as error:
                raise UsageError(
                    f"{given} cannot be sent to other processes ({first_line(error)}). Leave out {flag('jobs')}."
                ) from error

    def _claim_folder(self) -> None:
        taken = [path for name in _REPORTS if (path := self.out / name).exists()]
        if taken and not any(self.out.glob("*/*/trial.json")):
            raise UsageError(
                f"{taken[0]} is not of a comparison: another program wrote it. It is not replaced, so choose another "
                f"{flag('out')}."
            )
        with blamed_on_flags():
            require_writable(f"{flag('out')}", self.out / _REPORTS[0])
