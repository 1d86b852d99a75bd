"""A profile as a bar chart."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from curvgan._plots import Plot, figure
from curvgan._profiler.records import Measurement, Row

_ROWS = 24
_WASTED: dict[str, Any] = {"facecolor": "white", "hatch": "//////", "linewidth": 0.6}
_PASSES = {"forward_ms": "forward", "backward_ms": "first backward", "hvp_ms": "second backward"}


def product_chart(runs: Sequence[Measurement], title: str) -> Plot:
    rows = [row for row in runs[0].layers if row.hvp_ms >= 0.005 * runs[0].total_ms][:_ROWS]
    plot, axes = figure(size=(8, 1.6 + 0.11 * len(rows) * (len(runs) + 0.6)))
    height = 0.8 / len(runs)
    legend = []
    for number, run in enumerate(runs):
        by_name = {row.name: row for row in run.layers}
        present = [(place, by_name[row.name]) for place, row in enumerate(rows) if row.name in by_name]
        places = [place - 0.4 + (number + 0.5) * height for place, _ in present]
        useful = [row.hvp_ms - row.wasted_ms for _, row in present]
        axes.barh(places, useful, height, color=f"C{number}")
        axes.barh(places, [row.wasted_ms for _, row in present], height, useful, edgecolor=f"C{number}", **_WASTED)
        legend.append(Patch(color=f"C{number}", label=f"{run.backend}, {run.total_ms:,.1f} ms in all"))
    axes.legend(handles=[*legend, Patch(edgecolor="gray", label="wasted", **_WASTED)], loc="lower right")
    _label(axes, rows, "milliseconds in one product", title)
    return plot


def step_chart(runs: Sequence[Measurement]) -> Plot:
    """A panel for each way to run the step, on one scale."""
    by_name = [{row.name: row for row in run.layers} for run in runs]
    every = {name: row for own in reversed(by_name) for name, row in own.items()}
    times = {name: [own[name].all_passes_ms if name in own else 0 for own in by_name] for name in every}
    names = sorted(times, key=lambda name: -max(times[name]))[:_ROWS]
    rows = [every[name] for name in names if max(times[name]) >= 0.02 * max(times[names[0]])]
    size = 2.5 + 3.2 * len(runs), 1.4 + 0.2 * len(rows)
    plot, panels = figure(1, len(runs), size=size, sharex=True, sharey=True, squeeze=False)
    for axes, run, own in zip(panels[0], runs, by_name, strict=True):
        starts = [0.0] * len(rows)
        for key, label in _PASSES.items():
            widths = [getattr(own.get(row.name), key, 0.0) for row in rows]
            axes.barh(range(len(rows)), widths, left=starts, label=label)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        _label(axes, rows, "milliseconds in one step", f"{run.backend}: {run.total_ms:,.1f} ms")
    panels[0, 0].set_xlim(0, 1.03 * max(times[names[0]]))
    plot.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return plot


def _label(axes: Axes, rows: Sequence[Row], unit: str, title: str) -> None:
    axes.set_yticks(range(len(rows)), [row.label for row in rows], parse_math=False)
    axes.set(xlabel=unit, ylim=(len(rows) - 0.4, -0.6))
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
