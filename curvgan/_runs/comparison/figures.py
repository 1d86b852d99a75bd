"""A comparison's figures: curves, the map of rates, the score over the grid, and samples."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, LogNorm, Normalize, SymLogNorm
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from curvgan._core.plots import Plot, figure, plain
from curvgan._core.text import number
from curvgan._runs.comparison.grid import as_words
from curvgan._runs.comparison.records import Cell, Summary
from curvgan._runs.comparison.shown import Points, stored_points
from curvgan._runs.comparison.summary import best_cells, budget_of, is_signed, runs_of, varied_options, worst_last
from curvgan._runs.store.folder import RunFolder

_PANELS_IN_A_ROW = 4
_TITLE_WIDTH = 28
_REAL = "real data"
_FAILED: dict[str, Any] = {"facecolor": "0.88", "edgecolor": "white"}
# Black text can be read on all of these.
_SCORE_COLOURS = ListedColormap(colormaps["Blues"](np.linspace(0.65, 0.15, 256)))


def _name(method: str, width: int = 34) -> str:
    """Return a method's name for a legend, without the folders of its file."""
    first, *flags = method.split(" --")
    short = Path(first).name if ".py:" in first else first
    return plain(textwrap.fill(" --".join([short, *flags]), width, break_on_hyphens=False))


def _options(cell: Cell) -> list[str]:
    return [plain(f"{name} {as_words(value)}") for name, value in cell["options"].items()]


def _setting(cell: Cell, width: int = 40) -> str:
    return textwrap.fill(", ".join([f"rate {cell['lr']:g}", *_options(cell)]), width)


def _style(summary: Summary, method: str) -> dict[str, Any]:
    """Return a method's line style. It is the same in every figure, and also tells methods apart without colour."""
    place = list(dict.fromkeys(cell["method"] for cell in summary["table"])).index(method)
    line = ("-", "--", ":")[place // 10 % 3]
    return {"color": f"C{place % 10}", "marker": "os^Dv<>"[place % 7], "markersize": 4, "linestyle": line}


def _scale(summary: Summary, values: Sequence[float]) -> Normalize:
    """Choose a scale for these scores. Those that span more than a factor of ten get a logarithmic one.

    KID's unbiased estimate can fall below zero, and the scale is then linear around zero.
    """
    low = min(values, default=0.0)
    high = max(values, default=0.0)
    if is_signed(summary["measure"], values) or high <= 10 * abs(low):
        return Normalize(low, high)
    if low > 0:
        return LogNorm(low, high)
    linear_up_to = -low or min(value for value in values if value > 0)
    return SymLogNorm(10 ** math.ceil(math.log10(linear_up_to)), vmin=low, vmax=high)


def _finish(axes: Axes, summary: Summary, values: Sequence[float]) -> None:
    """Label and scale the axis of scores."""
    scale = _scale(summary, values)
    axes.set_ylabel(plain(textwrap.fill(summary["measure"], 36, break_on_hyphens=False)))
    if isinstance(scale, SymLogNorm):
        axes.set_yscale("symlog", linthresh=scale.linthresh)
        axes.set_ylim(-scale.linthresh, 2 * max(values))
    elif isinstance(scale, LogNorm):
        axes.set_yscale("log")
        _tick_plainly(axes.yaxis, scale)
    if min(values, default=0) < 0 < max(values, default=0):
        axes.axhline(0, color="lightgray", linewidth=0.8, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)


def _tick_plainly(axis: Axis, scale: Normalize) -> None:
    if isinstance(scale, LogNorm) and scale.vmax < 100 * scale.vmin:  # type: ignore[operator]
        # Ticks at powers of ten alone would be too few.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _spread(summary: Summary) -> str:
    seeds = summary["table"][0]["runs"]
    return f"median and range of {seeds} seeds" if seeds > 1 else "one seed"


def curves(summary: Summary) -> Plot:
    """Draw each method's score over training, with its best values of the grid."""
    best = best_cells(summary)
    drawn: list[float] = []
    along: Literal["seconds", "step"] = "seconds" if summary["seconds"] else "step"
    plot, axes = figure(size=(7.5, max(3.4, 0.8 + 0.4 * len(best))))
    for cell in best:
        ended = [run["curve"] for run in runs_of(summary, cell) if run["score"] is not None]
        places = np.median([[point[along] for point in own] for own in ended], 0)
        scores = np.array([[point["score"] for point in own] for own in ended])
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
    size = 1.4 + 0.075 * min(max(map(len, methods)), 34) + 3.2 * columns, max(3.2 * rows, 0.8 + 0.25 * len(methods))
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
    drawn: list[float] = []
    for order, (method, line) in enumerate(lines.items()):
        cells = [line[value] for value in values if value in line]
        style = _style(summary, method)
        # The methods are shifted sideways, so that their bars do not hide each other.
        shift = 0.2 * (order - (len(lines) - 1) / 2) / len(lines)
        places = np.array([place + shift for place, value in enumerate(values) if value in line])
        least, median, most = (
            np.array([cell[key] for cell in cells], np.float64) for key in ("least", "median", "most")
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
    """Draw the median score at each learning rate. A setting at which at most half of the seeds survive is grey."""
    cells = summary["table"]
    row_of = [(cell["method"], *_options(cell)) for cell in cells]
    rows = list(dict.fromkeys(row_of))
    columns = sorted({cell["lr"] for cell in cells})
    plot, axes = figure(size=(4.2 + 0.95 * max(len(columns), 3), min(1.3 + 0.5 * max(len(rows), 3), 200)))
    medians = np.full((len(rows), len(columns)), math.nan)
    for cell, own_row in zip(cells, row_of, strict=True):
        row = rows.index(own_row)
        column = columns.index(cell["lr"])
        survives = 2 * cell["survived"] > cell["runs"] and cell["median"] is not None
        if survives:
            medians[row, column] = cell["median"]
        else:
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **_FAILED))
        failure = max(cell["failures"], key=cell["failures"].__getitem__, default="") if not survives else ""
        text = f"{number(cell['median'], '.3g')}\n{failure or '{survived} of {runs}'.format(**cell)}"
        axes.text(column, row, text, ha="center", va="center", fontsize="small")
    scale = _scale(summary, medians[~np.isnan(medians)].tolist())
    image = axes.imshow(medians, _SCORE_COLOURS, scale, aspect="auto", interpolation="none")
    if not np.isnan(medians).all():
        bar = plot.colorbar(image, label=plain(textwrap.fill(f"{summary['measure']}; lower is better", 28)))
        _tick_plainly(bar.ax.yaxis, scale)
    axes.set_xticks(range(len(columns)), [f"{rate:g}" for rate in columns])
    labels = ["\n".join(filter(None, [_name(method), ", ".join(options)])) for method, *options in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xlabel("learning rate")
    axes.set_title(f"Median score after {budget_of(summary)}, and surviving seeds", fontsize="medium")
    if axes.patches:
        key = Patch(label="half of the seeds or more did not survive", **_FAILED)
        plot.legend(handles=[key], loc="outside lower center", frameon=False, fontsize="small")
    return plot


def samples(summary: Summary) -> Plot | None:
    """Draw the real data, and the samples of each method's median seed, so that none is shown at its luckiest."""
    pictures: list[tuple[str, Path]] = []
    folders = []
    for cell in best_cells(summary):
        run = runs_of(summary, cell)[cell["runs"] // 2]
        folder = RunFolder(Path(run["folder"]))
        if (path := folder.sample_at(run["steps"])).exists():
            title = _name(cell["method"], _TITLE_WIDTH), _setting(cell, _TITLE_WIDTH), f"score {run['score']:.3g}"
            pictures.append(("\n".join(title), path))
            folders.append(folder)
    if not pictures:
        return None
    points = [own for folder in folders if (own := stored_points(folder.path)) is not None]
    are_points = len(points) == len(pictures)
    if not are_points:
        pictures[:0] = [(_REAL, folder.data_picture) for folder in folders if folder.data_picture.exists()][:1]
    titles = [title for title, _ in pictures]
    if are_points and len(real := points[0].real):
        titles.insert(0, _REAL)
        points.insert(0, Points(real[:0], real))
    rows = math.ceil(len(titles) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(titles) / rows)
    lines = max(title.count("\n") for title in titles) + 1
    size = 0.3 + 2.6 * columns, (2.85 + 0.17 * lines) * rows
    plot, panels = figure(rows, columns, size=size, squeeze=False, sharex=are_points, sharey=are_points)
    plot.set_layout_engine("compressed")  # The usual layout misplaces the titles of square panels.
    for place, axes in enumerate(panels.flat):
        if place >= len(titles):
            axes.set_axis_off()
            continue
        axes.set_title(titles[place], fontsize="small")
        if are_points:
            _scatter(axes, points[place], _window(points))
        else:
            with Image.open(pictures[place][1]) as picture:
                axes.imshow(picture)
            axes.set_axis_off()
    return plot


def _window(panels: Sequence[Points]) -> np.ndarray:
    """Return the corners of a square that holds the real points, or else most of the generated ones."""
    real = panels[0].real
    points = real if len(real) else np.concatenate([own.generated for own in panels])
    low, high = np.quantile(np.nan_to_num(points), [0.005, 0.995], axis=0)
    return (low + high) / 2 + np.array([[-0.75], [0.75]]) * ((high - low).max() or 1)


def _scatter(axes: Axes, points: Points, window: np.ndarray) -> None:
    has_samples = bool(len(points.generated))
    axes.scatter(
        points.real[:, 0],
        points.real[:, 1],
        s=14 if has_samples else 4,
        color="0.7" if has_samples else "0.3",
        linewidths=0,
    )
    axes.scatter(points.generated[:, 0], points.generated[:, 1], s=4, alpha=0.5, color="C0", linewidths=0)
    axes.set(xlim=window[:, 0], ylim=window[:, 1], aspect="equal")
    inside = ((window[0] <= points.generated) & (points.generated <= window[1])).all(1)
    if has_samples and inside.mean() <= 0.99:
        axes.text(0.97, 0.03, f"{1 - inside.mean():.0%} outside", ha="right", transform=axes.transAxes, size="small")
