"""Turns the trials' records into one table."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from curvgan._core.text import Block, Table, number
from curvgan._runs.comparison.grid import as_words
from curvgan._runs.comparison.measures import SLICED
from curvgan._runs.comparison.records import Cell, CurvePoint, RunRecord, Summary
from curvgan._runs.comparison.trials import Trial

FAILURES = "diverged", "error"
_FACTOR = 10
# These two are fractions of the untrained score.
_CONVERGED = 1e-5
_LEAST_GAIN = 1e-4


def summarise(trials: Sequence[Trial], records: Sequence[Mapping[str, object]], threshold: float | None) -> Summary:
    """Build the table.

    A run survives if it ends healthy and scores at most ``threshold``. Without a given threshold, it must also have
    improved on its own untrained score.
    """
    runs = [_run(trial, record) for trial, record in zip(trials, records, strict=True)]
    starts = [run["curve"][0] for run in runs if run["curve"]]
    groups: dict[tuple[str, float], list[RunRecord]] = {}
    for trial, run in zip(trials, runs, strict=True):
        groups.setdefault((trial.method, run["lr"]), []).append(run)
    is_given = threshold is not None
    if threshold is None and starts:
        threshold = _default_threshold(starts, list(groups.values()))
    for run in runs:
        is_within = threshold is not None and worst_last(run["score"]) <= threshold
        run["survived"] = run["status"] == "finished" and is_within and (is_given or _has_improved(run))
    cells = [_cell(own) for own in groups.values()]
    for cell in cells:
        rivals = [other for other in cells if other["method"] == cell["method"]]
        cell["best"] = cell["median"] is not None and cell is min(rivals, key=lambda c: worst_last(c["median"]))
    measure = starts[0]["measure"] if starts else "score"
    rules = trials[0].rules
    return Summary(
        seconds=rules.seconds,
        steps=rules.steps,
        evaluations=rules.evaluations,
        features=str(rules.features),
        samples=rules.samples,
        rank_by=rules.rank_by,
        measure=measure,
        threshold=threshold,
        table=cells,
        runs=runs,
    )


def _default_threshold(starts: Sequence[CurvePoint], groups: Sequence[Sequence[RunRecord]]) -> float:
    """Choose a threshold that is near the best method's score, and far from the untrained one."""
    start = statistics.median(point["score"] for point in starts)
    ends = [[run["curve"][-1] for run in own if run["status"] == "finished"] for own in groups]
    best = min((statistics.median(point["score"] for point in own) for own in ends if own), default=start)
    # Zero means nothing for such a score, so only differences count.
    if is_signed(starts[0]["measure"], [start, best]):
        return best + (start - best) / _FACTOR
    # A best score within KID's error of zero, or one that has converged to rounding, is no fair yardstick.
    is_kid = starts[0]["measure"].startswith("KID")
    errors = [point["kid_error"] for own in ends for point in own if is_kid and "kid_error" in point]
    yardstick = max(best, min(errors, default=0.0), _CONVERGED * start)
    # KID and the Fréchet distance are squares of distances, and the sliced distance is not.
    factor = math.sqrt(_FACTOR) if starts[0]["measure"] == SLICED else _FACTOR
    return min(start / factor, factor * yardstick)


def is_signed(measure: str, scores: Iterable[float]) -> bool:
    """Whether the score can really fall below zero. KID's estimate does so only by chance."""
    return not measure.startswith("KID") and min(scores, default=0.0) < 0


def _has_improved(run: RunRecord) -> bool:
    start = run["curve"][0]["score"]
    return start - worst_last(run["score"]) > _LEAST_GAIN * abs(start)


def worst_last(score: float | None) -> float:
    return math.inf if score is None else score


def _run(trial: Trial, record: Mapping[str, Any]) -> RunRecord:
    """Describe one run. Whether it survived is filled in once the threshold is known."""
    last = record["curve"][-1] if record["curve"] else {"step": 0, "seconds": 0.0}
    return RunRecord(
        method=trial.name,
        options=dict(trial.options),
        lr=trial.settings.lr,
        seed=trial.settings.seed,
        model=trial.settings.model,
        loss=trial.settings.loss,
        folder=str(trial.path),
        steps=int(last["step"]),
        seconds=last["seconds"],
        score=None if record["status"] in FAILURES else last["score"],
        status=record["status"],
        error=record["error"],
        warnings=record["warnings"],
        curve=record["curve"],
        survived=False,
    )


def _cell(runs: Sequence[RunRecord]) -> Cell:
    """Summarise the seeds of one setting. A failed run counts as the worst, so failures cannot improve a median."""
    scores = [worst_last(run["score"]) for run in runs]
    first = runs[0]
    has_modes = any("modes" in point for run in runs for point in run["curve"])
    modes = [0 if run["score"] is None else run["curve"][-1].get("modes", 0) for run in runs if has_modes]
    return Cell(
        method=first["method"],
        options=first["options"],
        lr=first["lr"],
        model=first["model"],
        loss=first["loss"],
        median=_if_finite(statistics.median(scores)),
        least=_if_finite(min(scores)),
        most=_if_finite(max(scores)),
        modes=statistics.median(modes) if modes else None,
        steps=statistics.median(run["steps"] for run in runs),
        runs=len(runs),
        survived=sum(run["survived"] for run in runs),
        failures=dict(Counter(run["status"] for run in runs if run["status"] != "finished")),
        best=False,
    )


def _if_finite(score: float) -> float | None:
    return score if math.isfinite(score) else None


def varied_options(summary: Summary) -> list[str]:
    """Return the names of the grid's options, except the learning rate."""
    return list(dict.fromkeys(name for cell in summary["table"] for name in cell["options"]))


def runs_of(summary: Summary, cell: Cell) -> list[RunRecord]:
    """Return the runs behind one row of the table, from best to worst."""
    own = [run for run in summary["runs"] if all(run[key] == cell[key] for key in ("method", "options", "lr"))]
    return sorted(own, key=lambda run: worst_last(run["score"]))


def best_cells(summary: Summary) -> list[Cell]:
    """Return each method's best row, starting with the winner's."""
    return sorted((cell for cell in summary["table"] if cell["best"]), key=lambda cell: worst_last(cell["median"]))


def budget_of(summary: Summary) -> str:
    return f"{summary['seconds']:g} s" if summary["seconds"] else f"{summary['steps']:,} steps"


def blocks_of(summary: Summary) -> list[Block]:
    cells = summary["table"]
    traits: tuple[Literal["model", "loss"], ...] = "model", "loss"
    differing = [key for key in traits if len({cell[key] for cell in cells}) > 1]
    has_choice = len(cells) > len({cell["method"] for cell in cells})
    varied = varied_options(summary)
    differing = [key for key in differing if key not in varied]
    has_modes = any(cell["modes"] is not None for cell in cells)
    rows = [
        [
            cell["method"],
            *(str(cell[key]) for key in differing),
            *(as_words(cell["options"][key]) if key in cell["options"] else "" for key in varied),
            "*" * (cell["best"] and has_choice) + f"{cell['lr']:g}",
            number(cell["median"], ".3g"),
            " to ".join(number(cell[key], ".3g") for key in ("least", "most") if cell["runs"] > 1),
            *[number(cell["modes"], "g")] * has_modes,
            f"{cell['steps']:,.0f}",
            f"{cell['survived']}/{cell['runs']}",
            ", ".join(f"{count} {status}" for status, count in cell["failures"].items()),
        ]
        for cell in cells
    ]
    headers = (
        "method",
        *differing,
        *varied,
        "rate",
        "median",
        "range",
        *["modes"] * has_modes,
        "steps",
        "survived",
        "failures",
    )
    notes = [f"A run survives if it has learned, and scores at most {number(summary['threshold'], '.3g')}."]
    notes += [f"* is a method's best {'setting' if varied else 'rate'}."] * has_choice
    notes += ["All runs start from the same weights, so seeds vary only the batches."] * summary["same_start"]
    errors = {run["method"]: run["error"] for run in summary["runs"] if run["status"] == "error"}
    return [
        f"{summary['measure']} after {budget_of(summary)}; lower is better",
        Table(headers, rows, labels=1 + len(differing) + len(varied)),
        " ".join(notes),
        *(f"{method} failed: {error}" for method, error in errors.items()),
    ]
