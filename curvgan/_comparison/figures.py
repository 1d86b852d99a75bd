"""A comparison's figures: curves, the map of rates, the score over the grid, and samples."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from curvgan._comparison.grid import as_words
from curvgan._comparison.records import Cell, Summary
from curvgan._comparison.summary import best_cells, budget_of, is_signed, runs_of, varied_options, worst_last
from curvgan._plots import Plot, figure, plain
from curvgan._text import number
from curvgan._training.folder import RunFolder

_PANELS_IN_A_ROW = 4


def _name(method: str, width: int = 34) -> str:
    """Return a method's name for a legend, without the folders of its file."""
    first, *flags = method.split(" --")
    short = Path(first).name if ".py:" in first else first
    return plain(textwrap.fill(" --".join([short, *flags]), width, break_on_hyphens=False))


def _options(cell: Cell) -> list[str]:
    return [plain(f"{name} {as_words(value)}") for name, value in cell["options"].items()]


def _setting(cell: Cell) -> str:
    return textwrap.fill(", ".join([f"rate {cell['lr']:g}", *_options(cell)]), 40)


def _style(summary: Summary, method: str) -> dict[str, Any]:
    """Return a method's line style. It is the same in every figure, and also tells methods apart without colour."""
    place = list(dict.fromkeys(cell["method"] for cell in summary["table"])).index(method)
    line = ("-", "--", ":")[place // 10 % 3]
    return {"color": f"C{place % 10}", "marker": "os^Dv<>"[place % 7], "markersize": 4, "linestyle": line}


def _floor(summary: Summary) -> float | None:
    """Return the lowest score that a logarithmic axis shows, or ``None`` if the axis must be linear.

    The floor is needed because KID's unbiased estimate can fall below zero.
    """
    scores = [point["score"] for run in summary["runs"] for point in run["curve"]]
    return None if is_signed(summary["measure"], scores) else min((s for s in scores if s > 0), default=1.0)


def _finish(axes: Axes, summary: Summary, values: Sequence[float]) -> None:
    """Label and scale the axis of scores. Scores that span less than a factor of ten get a linear scale."""
    is_wide = _floor(summary) is not None and bool(values) and max(values) > 10 * min(values)
    axes.set(
        ylabel=plain(textwrap.fill(summary["measure"], 36, break_on_hyphens=False)),
        yscale="log" if is_wide else "linear",
    )
    if is_wide and max(values) < 100 * min(values):  # Ticks at powers of ten alone would be too few.
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def _spread(summary: Summary) -> str:
    seeds = summary["table"][0]["runs"]
    return f"median and range of {seeds} seeds" if seeds > 1 else "one seed"


def curves(summary: Summary) -> Plot:
    """Draw each method's score over training, with its best values of the grid."""
    best = best_cells(summary)
    floor = _floor(summary)
    drawn: list[float] = []
    along: Literal["seconds", "step"] = "seconds" if summary["seconds"] else "step"
    plot, axes = figure(size=(7.5, max(3.4, 0.8 + 0.4 * len(best))))
    for cell in best:
        ended = [run["curve"] for run in runs_of(summary, cell) if run["score"] is not None]
        places = np.median([[point[along] for point in own] for own in ended], 0)
        scores = np.array([[point["score"] for point in own] for own in ended]).clip(floor or -math.inf)
        style = _style(summary, cell["method"])
        # A seed that failed counts as the worst here too, so the curve ends at the table's median.
        failed = np.full((cell["runs"] - len(ended), len(places)), math.inf)
        label = f"{_name(cell['method'])}\n{_setting(cell)}" + (f"; {len(failed)} failed" if len(failed) else "")
        axes.plot(places, np.median([*scores, *failed], 0), label=label, **style)
        axes.fill_between(places, scores.min(0), scores.max(0), color=style["color"], alpha=0.15, linewidth=0)
        drawn += [scores.min(), scores.max()]
    axes.set_xlabel("seconds of training" if along == "seconds" else "steps")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=along == "step", steps=[1, 2, 5, 10]))
    _finish(axes, summary, drawn)
    if best:
        plot.legend(loc="outside right upper", frameon=False, title=_spread(summary), alignment="left")
    return plot


def sensitivity(summary: Summary) -> Plot | None:
    """Draw a panel for each option of the grid. At each value, a method has its best values of the other options."""
    methods = list(dict.fromkeys(cell["method"] for cell in summary["table"]))
    lines = {
        name: {method: _best_by_value(summary, method, name) for method in methods}
        for name in ("lr", *varied_options(summary))
    }
    lines = {name: own for name, own in lines.items() if any(len(line) > 1 for line in own.values())}
    if not lines or not best_cells(summary):
        return None
    rows = math.ceil(len(lines) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(lines) / rows)
    size = 2.4 + 3.2 * columns, max(3.2 * rows, 0.8 + 0.25 * len(methods))
    plot, panels = figure(rows, columns, size=size, squeeze=False, sharey=True)
    drawn = [
        score for axes, own in zip(panels.flat, lines.items(), strict=False) for score in _panel(axes, summary, *own)
    ]
    for axes in panels.flat[len(lines) :]:
        axes.remove()
    for place, axes in enumerate(panels.flat[: len(lines)]):
        _finish(axes, summary, drawn)
        axes.yaxis.label.set_visible(place % columns == 0)
    handles = [panels[0, 0].plot([], [], label=_name(own), **_style(summary, own))[0] for own in methods]
    title = f"after {budget_of(summary)};\n{_spread(summary)}"
    plot.legend(handles=handles, loc="outside right upper", frameon=False, title=title, alignment="left")
    return plot


def _best_by_value(summary: Summary, method: str, name: str) -> dict[object, Cell]:
    found: dict[object, Cell] = {}
    for cell in (cell for cell in summary["table"] if cell["method"] == method):
        if name in (values := {"lr": cell["lr"], **cell["options"]}):
            value = values[name] if type(values[name]) in (int, float) else as_words(values[name])
            found[value] = min(found.get(value, cell), cell, key=lambda own: worst_last(own["median"]))
    return found


def _panel(axes: Axes, summary: Summary, name: str, lines: Mapping[str, Mapping[Any, Cell]]) -> list[float]:
    """Draw one option's values at equal distances, and return the scores that were drawn."""
    values = list(dict.fromkeys(value for line in lines.values() for value in line))
    values = values if any(isinstance(value, str) for value in values) else sorted(values)
    floor = _floor(summary) or -math.inf
    drawn: list[float] = []
    for order, (method, line) in enumerate(lines.items()):
        cells = [line[value] for value in values if value in line]
        style = _style(summary, method)
        # The methods are shifted sideways, so that their bars do not hide each other.
        shift = 0.2 * (order - (len(lines) - 1) / 2) / len(lines)
        places = np.array([place + shift for place, value in enumerate(values) if value in line])
        least, median, most = (
            np.array([cell[key] for cell in cells], np.float64).clip(floor) for key in ("least", "median", "most")
        )
        axes.plot(places, median, **style)
        axes.vlines(places, least, np.where(np.isnan(most), median, most), color=style["color"], linewidth=1)
        # A cross at the top marks a value at which a seed failed.
        for place in places[np.isnan(most)]:
            axes.plot(place, 0.98, "x", color=style["color"], transform=axes.get_xaxis_transform())
        drawn += [score for score in (*least, *most) if not math.isnan(score)]
    ticks = [plain(value) if isinstance(value, str) else f"{value:g}" for value in values]
    axes.set_xticks(range(len(values)), ticks, rotation=30 if len("  ".join(ticks)) > 36 else 0)
    has_failures = any(cell["most"] is None for line in lines.values() for cell in line.values())
    label = "learning rate" if name == "lr" else plain(name)
    axes.set(xlabel=label + (" (a cross: a seed failed)" if has_failures else ""), xlim=(-0.4, len(values) - 0.6))
    return drawn


def rates(summary: Summary) -> Plot:
    cells = summary["table"]
    floor = _floor(summary)
    row_of = [(cell["method"], *_options(cell)) for cell in cells]
    rows = list(dict.fromkeys(row_of))
    columns = sorted({cell["lr"] for cell in cells})
    plot, axes = figure(size=(3.5 + 0.9 * max(len(columns), 4), min(1.2 + 0.5 * len(rows), 200)))
    alive = [max(c["median"], floor or -math.inf) for c in cells if c["survived"] and c["median"] is not None] or [1.0]
    low = min(alive)
    high = max(alive)
    scale = LogNorm(low, max(high, 2 * low), clip=True) if floor else Normalize(low, high, clip=True)
    colours = np.ones((len(rows), len(columns), 4))
    for cell, own_row in zip(cells, row_of, strict=True):
        row = rows.index(own_row)
        column = columns.index(cell["lr"])
        survives = 2 * cell["survived"] > cell["runs"]
        shade = 0.65 - 0.5 * float(scale(max(cell["median"] or 0, low)))
        colours[row, column] = colormaps["Blues"](shade) if survives else colormaps["Oranges"](0.3)
        verdict = max(cell["failures"], key=cell["failures"].__getitem__, default="") if not survives else ""
        text = f"{number(cell['median'], '.3g')}\n{verdict or '{survived} of {runs}'.format(**cell)}"
        axes.text(column, row, text, ha="center", va="center", fontsize="small")
    axes.imshow(colours, aspect="auto", interpolation="none")
    axes.set_xticks(range(len(columns)), [f"{rate:g}" for rate in columns])
    labels = ["\n".join(filter(None, [_name(method), ", ".join(options)])) for method, *options in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xlabel("learning rate")
    title = f"{plain(summary['measure'])} after {budget_of(summary)}"
    plot.suptitle(f"{title}\nThe median, and the seeds that survive: in blue most do", fontsize="medium")
    return plot


def samples(summary: Summary) -> Plot | None:
    """Draw the samples of each method's median seed, so that no method is shown at its luckiest."""
    shown = []
    for cell in best_cells(summary):
        run = runs_of(summary, cell)[cell["runs"] // 2]
        if (path := RunFolder(Path(run["folder"])).sample_at(run["steps"])).exists():
            shown.append((f"{_name(cell['method'])}\n{_setting(cell)}\nscore {run['score']:.3g}", path))
    if not shown:
        return None
    rows = math.ceil(len(shown) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(shown) / rows)
    plot, panels = figure(rows, columns, size=(2.8 * columns, 3.4 * rows), squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    for axes, (title, path) in zip(panels.flat, shown, strict=False):
        with Image.open(path) as picture:
            axes.imshow(picture)
        axes.set_title(title, fontsize="medium")
    return plot
