"""A profile as a bar chart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from curvgan._core.plots import Plot, figure
from curvgan._core.text import milliseconds
from curvgan._tools.profiler.conclusions import interval_of
from curvgan._tools.profiler.records import Measurement, Row, summed

_ROWS = 24
_LEAST_BAR = 0.02
_WASTED: dict[str, Any] = {"facecolor": "white", "hatch": "//////", "linewidth": 0.6}
_PASSES = {"forward_ms": "forward", "backward_ms": "first backward", "hvp_ms": "second backward"}


def product_chart(runs: Sequence[Measurement], title: str) -> Plot:
    labels, by_run = _bars(runs, lambda row: row.hvp_ms)
    plot, axes = figure(size=(8, 1.8 + 0.11 * len(labels) * (len(runs) + 0.6)))
    height = 0.8 / len(runs)
    legend = []
    for number, (run, rows) in enumerate(zip(runs, by_run, strict=True)):
        places = [place - 0.4 + (number + 0.5) * height for place in range(len(rows))]
        useful = [row.hvp_ms - row.wasted_ms for row in rows]
        axes.barh(places, useful, height, color=f"C{number}")
        axes.barh(places, [row.wasted_ms for row in rows], height, useful, edgecolor=f"C{number}", **_WASTED)
        _whiskers(axes, places, [row.hvp_ms for row in rows], rows)
        legend.append(Patch(color=f"C{number}", label=_total(run)))
    legend.append(Patch(edgecolor="gray", label="wasted", **_WASTED))
    plot.legend(handles=legend, loc="outside lower center", ncols=min(len(legend), 3), frameon=False)
    _label(axes, labels, f"milliseconds in one product{_rounds(runs)}", title)
    return plot


def step_chart(runs: Sequence[Measurement]) -> Plot:
    """A panel for each way to run the step, on one scale."""
    labels, by_run = _bars(runs, lambda row: row.all_passes_ms)
    size = 2.5 + 3.2 * len(runs), 1.6 + 0.2 * len(labels)
    plot, panels = figure(1, len(runs), size=size, sharex=True, sharey=True, squeeze=False)
    for axes, run, rows in zip(panels[0], runs, by_run, strict=True):
        starts = [0.0] * len(rows)
        for key, label in _PASSES.items():
            widths = [getattr(row, key) for row in rows]
            axes.barh(range(len(rows)), widths, left=starts, label=label)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        _whiskers(axes, range(len(rows)), starts, rows)
        _label(axes, labels, f"milliseconds in one step{_rounds(runs)}", _total(run))
    panels[0, 0].set_xlim(0, 1.03 * max(row.all_passes_ms + row.above_ms for rows in by_run for row in rows))
    plot.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return plot


def _bars(runs: Sequence[Measurement], ms_of: Callable[[Row], float]) -> tuple[list[str], list[list[Row]]]:
    """Return the labels, and each run's rows for those. A run's rows add up to its time without the instruments."""
    by_name = [{row.name: _scaled(row, run) for row in run.layers} for run in runs]
    every = {name: row for own in reversed(by_name) for name, row in own.items()}
    largest = {name: max(ms_of(own[name]) for own in by_name if name in own) for name in every}
    names = sorted(largest, key=lambda name: -largest[name])[:_ROWS]
    names = [name for name in names if largest[name] >= _LEAST_BAR * largest[names[0]]]
    labels = [every[name].label for name in names]
    by_run = [[own.get(name, Row(name, "")) for name in names] for own in by_name]
    if len(names) < len(every):
        labels.append(f"{len(every) - len(names)} more rows")
        for rows, own in zip(by_run, by_name, strict=True):
            rows.append(summed("", [row for name, row in own.items() if name not in names]))
    return labels, by_run


def _scaled(row: Row, run: Measurement) -> Row:
    factor = run.total_ms / (run.instrumented_ms or run.total_ms)
    times: dict[str, Any] = {key: factor * value for key, value in vars(row).items() if key.endswith("_ms")}
    return replace(row, **times)


def _whiskers(axes: Axes, places: Sequence[float], ends: Sequence[float], rows: Sequence[Row]) -> None:
    reaches = [row.below_ms for row in rows], [row.above_ms for row in rows]
    axes.errorbar(ends, places, xerr=reaches, fmt="none", ecolor="0.2", elinewidth=0.8)


def _total(run: Measurement) -> str:
    interval = f" ({interval_of(run)})" if len(run.rounds_ms) > 1 else ""
    return f"{run.backend}: {milliseconds(run.total_ms)} ms{interval}"


def _rounds(runs: Sequence[Measurement]) -> str:
    rounds = len(runs[0].rounds_ms)
    warning = "" if all(run.is_steady for run in runs) else "; not steady"
    return f"\n(median and interval of {rounds} rounds{warning})" if rounds > 1 else "\n(one round)"


def _label(axes: Axes, labels: Sequence[str], unit: str, title: str) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel=unit, ylim=(len(labels) - 0.4, -0.6))
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
