"""A profile as a bar chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from curvgan._profiler.records import Measurement

_ROWS = 24
_WASTED: dict[str, Any] = {"facecolor": "white", "hatch": "//////", "linewidth": 0.6}


def save_chart(runs: Sequence[Measurement], title: str, path: str | Path) -> None:
    rows = [row for row in runs[0].layers if row.hvp_ms >= 0.005 * runs[0].total_ms][:_ROWS]
    figure = Figure(figsize=(8, 1.6 + 0.11 * len(rows) * (len(runs) + 0.6)), layout="constrained")
    axes, height, legend = figure.subplots(), 0.8 / len(runs), []
    for number, run in enumerate(runs):
        by_name = {row.name: row for row in run.layers}
        present = [(place, by_name[row.name]) for place, row in enumerate(rows) if row.name in by_name]
        places = [place - 0.4 + (number + 0.5) * height for place, _ in present]
        useful = [row.hvp_ms - row.wasted_ms for _, row in present]
        axes.barh(places, useful, height, color=f"C{number}")
        axes.barh(places, [row.wasted_ms for _, row in present], height, useful, edgecolor=f"C{number}", **_WASTED)
        legend.append(Patch(color=f"C{number}", label=f"{run.backend}, {run.total_ms:,.1f} ms in all"))
    axes.legend(handles=[*legend, Patch(edgecolor="gray", label="wasted", **_WASTED)], loc="lower right")
    axes.set_yticks(range(len(rows)), [row.label for row in rows], parse_math=False)
    axes.set(xlabel="milliseconds in one product", ylim=(len(rows) - 0.4, -0.6))
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
