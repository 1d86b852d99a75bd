"""What ``curvgan.compare`` returns."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from curvgan._core.errors import CurvganError
from curvgan._core.files import write_atomically
from curvgan._core.plots import Plot
from curvgan._core.text import Block, Record, TableReport, as_csv
from curvgan._runs.comparison import figures
from curvgan._runs.comparison.grid import as_words
from curvgan._runs.comparison.records import Cell, RunRecord, Setting, Summary
from curvgan._runs.comparison.summary import FAILURES, best_cells, blocks_of, runs_of, varied_options
from curvgan._runs.results.loading import open_run, remember_model
from curvgan._runs.results.run import Run
from curvgan._runs.settings.fields import Settings
from curvgan._runs.sources.objects import Given, name_or_object

FIGURES = "curves", "rates", "sensitivity", "samples"


class Comparison(TableReport):
    """The result of ``curvgan.compare``. A notebook shows its table and its curves.

    Attributes:
        path: The folder that holds the table and every run.
        table: A dict for each method and each combination of the grid's values, with the ``median``, ``least`` and
            ``most`` of the seeds' scores.
        runs: A dict for each run, with its ``seed``, ``score``, ``status``, ``curve`` and ``folder``.

    Examples:
        >>> winner = min(comparison.table, key=lambda row: row["median"])["method"]
    """

    def __init__(self, path: Path, summary: Summary, settings: Mapping[Path, Settings]) -> None:
        self.path = path
        self._summary = summary
        self._settings = settings
        self.table: list[Cell] = copy.deepcopy(summary["table"])
        self.runs: list[RunRecord] = copy.deepcopy(summary["runs"])
        for folder, own in settings.items():
            remember_model(folder, own)

    def to_dict(self) -> dict[str, Any]:
        """Return everything that ``compare.json`` holds.

        Returns:
            A copy of the table, the runs with their curves, and the environment.

        Examples:
            >>> comparison.to_dict()["steps"]
            2
        """
        return copy.deepcopy(dict(self._summary))

    def best(self, method: str | None = None, *, seed: int | None = None) -> Run:
        """Open the run of the winning method, or of a method that you name, with its best values of the grid.

        Args:
            method: A method's name. By default it is the one with the lowest median score.
            seed: By default the seed with the median score, so that the run is typical and not lucky.

        Returns:
            The run, at its last step.

        Examples:
            >>> comparison.best("Adam").step
            2
        """
        cells = [cell for cell in best_cells(self._summary) if method in (None, cell["method"])]
        if not cells:
            names = ", ".join(repr(cell["method"]) for cell in best_cells(self._summary)) or "none"
            raise CurvganError(f"{method or 'This comparison'} has no best run. The methods that have one: {names}.")
        runs = [run for run in runs_of(self._summary, cells[0]) if run["status"] not in FAILURES]
        if not (chosen := [run for run in runs if seed in (None, run["seed"])]):
            raise CurvganError(f"No run of seed {seed} ended well. Choose among {sorted(run['seed'] for run in runs)}.")
        middle = min(cells[0]["runs"] // 2, len(chosen) - 1)
        settings = self._settings[folder := Path(chosen[middle]["folder"])]
        source = name_or_object(settings, "model")
        model = source.target if isinstance(source, Given) else None
        return open_run(folder, None, None, device=settings.device, model=model)

    def figure(self, kind: Literal["curves", "rates", "sensitivity", "samples"] = "curves") -> Plot:
        """Draw one of the comparison's figures.

        Args:
            kind: ``"curves"`` for the score over training, ``"rates"`` for a map of the learning rates that succeed,
                ``"sensitivity"`` for the last score against each option of the grid, or ``"samples"``.

        Returns:
            A Matplotlib figure.

        Examples:
            >>> comparison.figure("curves").savefig("curves.pdf")
        """
        if kind not in FIGURES:
            raise CurvganError(f"A comparison has no figure {kind!r}. Choose among {', '.join(map(repr, FIGURES))}.")
        if (plot := getattr(figures, kind)(self._summary)) is None:
            need = "a grid" if kind == "sensitivity" else "a Setup whose sample gives images or points in the plane"
            raise CurvganError(f"There is no figure {kind!r}. It needs {need}, and a run that ended well.")
        return plot

    def save_figures(self, folder: str | Path, format: str = "pdf") -> list[Path]:
        """Save every figure that this comparison has.

        Args:
            folder: Where to put the files.
            format: ``"pdf"``, ``"svg"`` or ``"png"``.

        Returns:
            The paths of the files.

        Examples:
            >>> paths = comparison.save_figures("figures", "svg")
        """
        if format not in ("pdf", "svg", "png"):
            raise CurvganError(f"format must be 'pdf', 'svg' or 'png', not {format!r}.")
        plots = {
            Path(folder, f"{kind}.{format}").expanduser(): getattr(figures, kind)(self._summary) for kind in FIGURES
        }
        plots = {path: plot for path, plot in plots.items() if plot is not None}
        for path, plot in plots.items():
            write_atomically(path, partial(plot.savefig, format=format, dpi=150))
        return list(plots)

    def curves_to_csv(self, path: str | Path | None = None) -> str:
        """Write every score of every run as CSV, for plots of your own.

        Args:
            path: The file to write. Without one, the text is only returned.

        Returns:
            The text, with a row for each score.

        Examples:
            >>> text = comparison.curves_to_csv("curves.csv")
        """
        records = (
            {**self._labels_of(run), "seed": run["seed"], **point}
            for run in self._summary["runs"]
            for point in run["curve"]
        )
        return as_csv(records, path)

    def _labels_of(self, entry: Setting) -> dict[str, object]:
        """Return the columns that identify a run. An option gets a prefix, since it may be called ``seconds`` too."""
        values = {f"option_{name}": entry["options"].get(name) for name in varied_options(self._summary)}
        options = {name: as_words(own) if isinstance(own, list) else own for name, own in values.items()}
        return {"method": entry["method"], **options, "lr": entry["lr"]}

    def _records(self) -> Iterator[Record]:
        for cell in self._summary["table"]:
            numbers = {key: cell[key] for key in ("median", "least", "most", "steps", "runs", "survived", "best")}
            numbers |= {} if cell["modes"] is None else {"modes": cell["modes"]}
            failures = ", ".join(f"{count} {status}" for status, count in cell["failures"].items())
            yield {**self._labels_of(cell), "measure": self._summary["measure"], **numbers, "failures": failures}

    def _blocks(self, full: bool) -> Iterable[Block]:
        return blocks_of(self._summary)

    def _plots(self) -> Iterable[Plot]:
        return [self.figure("curves")]
