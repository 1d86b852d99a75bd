"""``curvgan compare``."""

import dataclasses
import hashlib
import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro

from curvgan._cli.output import write_json
from curvgan._cli.train import Train
from curvgan._cli.train_settings import typed_names, validate
from curvgan._cli.usage import blamed_on_flags, flag, require_count, require_writable
from curvgan._comparison import figures
from curvgan._comparison.jobs import run_jobs
from curvgan._comparison.summary import blocks_of, summarise
from curvgan._comparison.trials import Origin, Rules, Trial, run_trial, trainer_for
from curvgan._errors import CurvganError, UsageError
from curvgan._files import write_atomically
from curvgan._text import as_text
from curvgan._training.run import Run
from curvgan._training.scores import Scorer
from curvgan._training.settings import Settings
from curvgan.measure import environment

MAX_RUNS = 10_000
_REPORTS = "compare.json", "table.txt", "curves.png", "rates.png", "samples.png"
_NOT_PASSED_ON = {
    "optimizer": "Name it in --methods.",
    "seed": "Use --seeds.",
    "steps": "Give it once, for all methods.",
    "out": "Give it once, for all methods.",
    **dict.fromkeys(("overwrite", "new_data", "new_code"), "Use --redo, or choose another --out."),
    **dict.fromkeys(("tensorboard", "checkpoint_every", "sample_every", "snapshot_every"), "Leave it out."),
}


class _Vetted(NamedTuple):
    """A method that can be run, with the name of the score that it would get."""

    settings: Settings
    origin: Origin
    measure: str


@dataclass(kw_only=True)
class Compare:
    """Train methods by rates by seeds at equal cost, and report them side by side.

    Any other flag of curvgan train, such as --model, --data or --compile, goes to every run. Each method starts from
    its own defaults. The same command goes on where it was stopped, and may add methods, rates and seeds."""

    methods: tuple[str, ...] = ("adam", "acgd")
    """Each is a value of --optimizer, with any flags of its own in the same quotes: adam "sga --lam 0.1" my.py:Mine"""
    rates: tuple[float, ...] = ()
    """Learning rates. By default each method's own."""
    seeds: tuple[int, ...] = (3,)
    """How many seeds, from 0. Several numbers are the seeds themselves."""
    seconds: float | None = None
    """Training time for each run, without scoring and compiling. By default 60."""
    steps: int | None = None
    """Steps for each run, in place of --seconds."""
    jobs: int = 1
    """Runs at a time. They share the threads evenly."""
    evaluations: int = 5
    """Scores along each run, besides the one at its start."""
    features: str = "random"
    """For KID, as in curvgan score."""
    count: int = 1000
    """Samples on each side of KID."""
    threshold: float | None = None
    """The highest score with which a run survives. By default it follows from the untrained and the best scores."""
    redo: tyro.conf.FlagCreatePairsOff[bool] = False
    """Delete the runs whose code or data has changed, and make them again. The others stay."""
    out: Path = Path("runs/comparison")
    """The folder for the table, the pictures and every run."""
    json: Path | None = None
    """Also write compare.json here."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # the flags of train

    def run(self) -> int:
        summary = self.report()
        return int(any(run["status"] == "error" for run in summary["runs"]))

    def report(self) -> dict[str, Any]:
        self.out = self.out.expanduser()
        trials, threads = self._trials(), max(torch.get_num_threads() // max(self.jobs, 1), 1)
        records = self._usable_records(trials)
        left = [place for place, record in enumerate(records) if not record or record["status"] in (None, "error")]
        print(f"{len(trials) - len(left)} of {len(trials)} runs are done already.", flush=True)
        results = run_jobs(run_trial, [trials[place] for place in left], self.jobs, threads=threads)
        for place, record in zip(left, results, strict=True):
            records[place] = record
        machine = environment(torch.device(trials[0].settings.device)) | {"threads": threads}
        summary = summarise(trials, [record for record in records if record], self.threshold)
        summary = {"format_version": 2, "environment": machine, **summary}
        self._publish(summary)
        return summary

    def _usable_records(self, trials: Sequence[Trial]) -> list[dict[str, Any] | None]:
        """``None`` for each trial that starts anew. A stale one that ended in an error does so without asking."""
        records = {trial.path: trial.stored() for trial in trials}
        changes = {trial.path: trial.changes_since(own) for trial in trials if (own := records[trial.path])}
        stale = [trial for trial in trials if changes.get(trial.path)]
        costly = [trial for trial in stale if (own := records[trial.path]) and own["status"] != "error"]
        if costly and not self.redo:
            causes = dict.fromkeys(change for trial in costly for change in changes[trial.path])
            methods = dict.fromkeys(trial.method for trial in costly)
            raise UsageError(
                f"{', '.join(causes)} changed since {len(costly)} of these {len(trials)} runs were made: those of "
                f"{', '.join(methods)}. Add --redo to make those again, or undo the change, or choose another --out."
            )
        self._claim_folder()
        for trial in trials:
            if changes.get(trial.path):
                trial.discard()
                records[trial.path] = None
            elif (own := records[trial.path]) and "code" not in own and trial.origin.code:
                print(f"{trial.file} has no record of imported files, so those are taken to be unchanged.")
                trial.write(own)
        return list(records.values())

    def _trials(self) -> list[Trial]:
        """Seed by seed, so that a drift in the machine's speed hits all methods alike. Every slip is refused here."""
        rules, methods = self._rules(), list(dict.fromkeys(" ".join(method.split()) for method in self.methods))
        seeds = range(self.seeds[0]) if len(self.seeds) == 1 else list(dict.fromkeys(self.seeds))
        rates = list(dict.fromkeys(self.rates))
        if not 1 <= (count := len(methods) * len(seeds) * max(len(rates), 1)) <= MAX_RUNS:
            raise UsageError(f"That makes {count:,} runs. Give --methods, --rates and --seeds for 1 to {MAX_RUNS:,}.")
        bases = {method: self._vetted(method, rules) for method in methods}
        measures = {vetted.measure: method for method, vetted in bases.items()}
        if len(measures) > 1:
            raise UsageError(
                f"These would be scored in different ways, and cannot share a table. "
                f"{' '.join(f'For {method}: {measure}.' for measure, method in measures.items())} Compare them apart, "
                "or give their models the same score."
            )
        return [
            Trial(method, dataclasses.replace(base, lr=rate, seed=seed), rules, self._place(method, rate, seed), origin)
            for seed in seeds
            for method, (base, origin, _) in bases.items()
            for rate in rates or [base.lr]
        ]

    def _rules(self) -> Rules:
        if self.seconds is not None and self.steps is not None:
            raise UsageError("--seconds compares at equal time, and --steps at equal steps. Choose one.")
        for name in ("steps", "jobs", "evaluations"):
            require_count(name, getattr(self, name))
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise UsageError(f"--threshold must be a finite number, not {self.threshold}.")
        for name, value in (("seconds", self.seconds), *(("rates", rate) for rate in self.rates)):
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{flag(name)} must be a finite number above zero, not {value}.")
        require_writable("--json", self.json)
        seconds = None if self.steps else self.seconds or 60.0
        return Rules(
            seconds, self.steps, min(self.evaluations, self.steps or self.evaluations), self.features, self.count
        )

    def _vetted(self, method: str, rules: Rules) -> _Vetted:
        """It is built and scored once, untrained."""
        name, *own = re.split(r" (?=--)", method, maxsplit=1)
        try:
            words = [word for word in (*self.unknown, *shlex.split("".join(own))) if word != "--resume"]
        except ValueError as error:
            raise UsageError(f"Cannot read the flags of {method}: {error}. Check its quotes.") from error
        fixed_rates = dict.fromkeys(
            ("lr", "lr_g", "lr_d", "player_lr") if self.rates else (), "--rates sets all rates."
        )
        for key in sorted(typed_names(words).intersection(refused := _NOT_PASSED_ON | fixed_rates)):
            raise UsageError(f"{flag(key)} does not apply to one run of a comparison. {refused[key]}")
        try:
            words += ["--lr", repr(self.rates[0])] if self.rates else []  # so that no recipe gives a player its own
            settings = Train.parsed([*words, "--optimizer", name]).new_settings()[0]
            trainer = trainer_for(validate(settings, 1, self.out))
            trainer.start_from_stored()
            measure = Scorer(rules.features, rules.samples)(Run.of(trainer))["measure"]
        except CurvganError as error:
            raise UsageError(f"For {method}: {error}") from error
        completed = {key: getattr(trainer.settings, key) for key in ("model", "loss")}
        return _Vetted(dataclasses.replace(settings, **completed), Origin.of(trainer), measure)

    def _place(self, method: str, rate: float, seed: int) -> Path:
        name = re.sub(r"[^a-z0-9.]+", "-", method.lower())[-48:].strip("-.")
        name += "" if name == method else f"-{hashlib.blake2b(method.encode(), digest_size=3).hexdigest()}"
        return self.out / name / f"lr{rate!r}-seed{seed}"

    def _claim_folder(self) -> None:
        taken = [path for name in _REPORTS if (path := self.out / name).exists()]
        if taken and not any(self.out.glob("*/*/trial.json")):
            raise UsageError(f"{taken[0]} is not of a comparison, so it is not replaced. Choose another --out.")
        with blamed_on_flags():
            require_writable("--out", self.out / _REPORTS[0])

    def _publish(self, summary: dict[str, Any]) -> None:
        blocks = blocks_of(summary)
        print(as_text(blocks))
        write_atomically(self.out / "compare.json", lambda file: file.write(json.dumps(summary, indent=1).encode()))
        write_atomically(self.out / "table.txt", lambda file: file.write(f"{as_text(blocks, 160)}\n".encode()))
        write_json(self.json, summary)
        for name in ("curves", "rates", "samples"):
            if (plot := getattr(figures, name)(summary)) is not None:
                write_atomically(self.out / f"{name}.png", plot.savefig)
        print(f"\nThe table, the pictures and the runs are in {self.out}.")
