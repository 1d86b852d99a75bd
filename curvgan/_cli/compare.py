"""``curvgan compare``."""

import ast
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from curvgan._cli.extra_flags import typed_names
from curvgan._cli.output import write_json
from curvgan._cli.train import Train
from curvgan._core.errors import UsageError
from curvgan._runs.comparison.grid import Contestant
from curvgan._runs.comparison.measures import Ranking
from curvgan._runs.comparison.report import Comparison
from curvgan._runs.comparison.study import Study
from curvgan._runs.settings.usage import require_writable


@dataclass(kw_only=True)
class Compare:
    """Train methods over a grid and seeds at equal cost, and report them side by side.

    Any other flag of curvgan train, such as --model, --data or --compile, goes to every run. Each method starts from
    its own defaults. The same command goes on where it was stopped, and may add methods, values and seeds."""

    methods: tuple[str, ...] = ("adam", "acgd")
    """Each is a value of --optimizer, with any flags of its own in the same quotes: adam "sga --lam 0.1" my.py:Mine"""
    names: tuple[str, ...] = ()
    """What the table and the figures call the methods, in the same order."""
    grid: tuple[str, ...] = ()
    """Values to try of any options, as in lam=0.03,0.1 batch-size=16,64. A method skips those that it does not have."""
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
    """As in curvgan score."""
    count: int = 1000
    """Samples on each side of a score."""
    rank_by: Ranking = "auto"
    """The score that counts. auto is kid for images and sliced for points. frechet is FID with Inception."""
    threshold: float | None = None
    ("The highest score that counts as a successful run. By default it follows from the untrained and the best scores.")
    redo: tyro.conf.FlagCreatePairsOff[bool] = False
    """Delete the runs whose code or data has changed, and make them again. The others stay."""
    out: Path = Path("runs/comparison")
    """The folder for the table, the pictures and every run."""
    figures: tuple[Literal["png", "pdf", "svg"], ...] = ("png",)
    """The formats in which the figures are saved."""
    json: Path | None = None
    """Also write compare.json here."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""
    unknown: tyro.conf.Suppress[Sequence[str]] = ()  # These are the flags that go on to curvgan train.

    def run(self) -> int:
        return int(any(run["status"] == "error" for run in self.compared().runs))

    def compared(self) -> Comparison:
        require_writable("--json", self.json)
        comparison = Study(
            methods=self._methods(),
            grid=dict(map(_axis_of, self.grid)),
            rates=self.rates,
            seeds=self.seeds[0] if len(self.seeds) == 1 else self.seeds,
            seconds=self.seconds,
            steps=self.steps,
            jobs=self.jobs,
            evaluations=self.evaluations,
            features=self.features,
            count=self.count,
            rank_by=self.rank_by,
            threshold=self.threshold,
            redo=self.redo,
            out=self.out,
        ).run()
        print(comparison.text(width=None))
        write_json(self.json, comparison.to_dict())
        for suffix in self.figures:
            comparison.save_figures(comparison.path, suffix)
        print(f"\nThe table, the pictures and the runs are in {comparison.path}.")
        return comparison

    def _methods(self) -> list[Contestant]:
        typed = [" ".join(method.split()) for method in self.methods]
        if self.names and len(self.names) != len(typed):
            raise UsageError(
                f"There are {len(typed)} methods and {len(self.names)} names. Give one of --names for each."
            )
        return [self._method(*pair) for pair in dict.fromkeys(zip(typed, self.names or typed, strict=True))]

    def _method(self, typed: str, name: str) -> Contestant:
        optimizer, *own = re.split(r" (?=--)", typed, maxsplit=1)
        try:
            words = [word for word in (*self.unknown, *shlex.split("".join(own))) if word != "--resume"]
        except ValueError as error:
            raise UsageError(f"Cannot read the flags of {typed}: {error}. Check its quotes.") from error
        return Contestant(name, typed, optimizer, Train.parsed(words).asked(), typed_names(typed.split()))


def _axis_of(word: str) -> tuple[str, list[object]]:
    """Read one word of ``--grid``. A value with spaces is several numbers, as in ``"betas=0 0.9,0.5 0.999"``."""
    name, _, values = word.partition("=")
    if not name or not values:
        raise UsageError(f"--grid takes words such as lam=0.03,0.1 with no space after a comma, not {word!r}.")
    parts = [[_value_of(own) for own in value.split()] for value in values.split(",") if value.strip()]
    return name.lstrip("-").replace("-", "_"), [own[0] if len(own) == 1 else tuple(own) for own in parts]


def _value_of(word: str) -> object:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(word.capitalize() if word in ("true", "false", "none") else word)
    return word
