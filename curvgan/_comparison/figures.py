"""A comparison's pictures: curves, the map of rates, and samples."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from PIL import Image

from curvgan._comparison.summary import budget_of, is_signed, worst_last
from curvgan._plots import figure, plain
from curvgan._text import number
from curvgan._training.folder import RunFolder

Summary = Mapping[str, Any]
_PANELS_IN_A_ROW = 5


def _label(method: str, width: int = 34) -> str:
    name, *flags = method.split(" --")
    return plain(textwrap.fill(" --".join([Path(name).name, *flags]), width, break_on_hyphens=False))


def _best(summary: Summary) -> list[tuple[Any, list[Any]]]:
    """Each method's cell at its best rate, with its runs from best to worst."""
    runs = sorted(summary["runs"], key=lambda run: worst_last(run["score"]))
    cells = sorted((cell for cell in summary["table"] if cell["best"]), key=lambda cell: cell["median"])
    return [(c, [run for run in runs if (run["method"], run["lr"]) == (c["method"], c["lr"])]) for c in cells]


def _floor(summary: Summary) -> float | None:
    """For a logarithmic scale, since an unbiased estimate can fall below zero. ``None`` asks for a linear scale."""
    scores = [point["score"] for run in summary["runs"] for point in run["curve"]]
    return None if is_signed(summary["measure"], scores) else min((s for s in scores if s > 0), default=1.0)


def curves(summary: Summary) -> Figure:
    best, floor = _best(summary), _floor(summary)
    plot, axes = figure(size=(9, max(4.2, 0.24 * len(best))))
    for place, (cell, runs) in enumerate(best):
        finished = [run["curve"] for run in runs if run["score"] is not None]
        times, scores = (np.array([[point[key] for point in own] for own in finished]) for key in ("seconds", "score"))
        times, scores, colour = np.median(times, 0), scores.clip(floor or -math.inf), f"C{place % 10}"
        label = f"{_label(cell['method'])}, {cell['lr']:g}"
        axes.plot(times, np.median(scores, 0), ("-", "--", ":")[place // 10 % 3], color=colour, label=label)
        axes.fill_between(times, scores.min(0), scores.max(0), color=colour, alpha=0.1, linewidth=0)
    axes.set(xlabel="seconds of training", ylabel=summary["measure"], yscale="log" if floor else "linear")
    axes.set_title("Each method at its best rate: the median and range of the seeds", fontsize="medium")
    if best:
        plot.legend(loc="outside right upper", fontsize="small")
    return plot


def rates(summary: Summary) -> Figure:
    cells = summary["table"]
    methods, columns = list(dict.fromkeys(c["method"] for c in cells)), sorted({c["lr"] for c in cells})
    plot, axes = figure(size=(3.5 + 0.9 * max(len(columns), 4), 1.2 + 0.5 * len(methods)))
    floor = _floor(summary)
    alive = [max(c["median"], floor or -math.inf) for c in cells if c["survived"] and c["median"] is not None] or [1.0]
    low, high = min(alive), max(alive)
    scale = LogNorm(low, max(high, 2 * low), clip=True) if floor else Normalize(low, high, clip=True)
    colours = np.ones((len(methods), len(columns), 4))
    for cell in cells:
        row, column = methods.index(cell["method"]), columns.index(cell["lr"])
        survives = 2 * cell["survived"] > cell["runs"]
        shade = 0.65 - 0.5 * float(scale(max(cell["median"] or 0, low)))
        colours[row, column] = colormaps["Blues"](shade) if survives else colormaps["Oranges"](0.3)
        verdict = max(cell["failures"], key=cell["failures"].get, default="") if not survives else ""
        text = f"{number(cell['median'], '.2g')}\n{verdict or '{survived} of {runs}'.format(**cell)}"
        axes.text(column, row, text, ha="center", va="center", fontsize="small")
    axes.imshow(colours, aspect="auto")
    axes.set_xticks(range(len(columns)), [f"{rate:g}" for rate in columns])
    axes.set_yticks(range(len(methods)), map(_label, methods), fontsize="small")
    axes.set_xlabel("learning rate")
    plot.suptitle(
        f"{summary['measure']} after {budget_of(summary)}\nThe median, and the seeds that survive: in blue most do",
        fontsize="medium",
    )
    return plot


def samples(summary: Summary) -> Figure | None:
    """Of each method's middle seed, so that none is shown at its luckiest."""
    shown = []
    for cell, runs in _best(summary):
        run = runs[len(runs) // 2]
        if (path := RunFolder(Path(run["folder"])).sample_at(run["steps"])).exists():
            shown.append((f"{_label(cell['method'])}\nrate {cell['lr']:g}, score {run['score']:.2g}", path))
    if not shown:
        return None
    rows = math.ceil(len(shown) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(shown) / rows)
    plot, panels = figure(rows, columns, size=(2.8 * columns, 3.2 * rows), squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    for axes, (title, path) in zip(panels.flat, shown, strict=False):
        with Image.open(path) as picture:
            axes.imshow(picture)
        axes.set_title(title, fontsize="small")
    return plot
