"""Figures of traces, couplings and densities."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from curvgan._core.plots import Plot, figure

SYMMETRIC = "eigenvalue of the symmetric part"
ROTATION = "rate of rotation"
_MOST_BARS = 40
_MOST_LABELS = 80
_LEAST_SHOWN = 1e-5  # A norm below this share of the largest may be mere rounding, and would use up the colours.


class Estimated(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def error(self) -> float: ...


class Smoothable(Protocol):
    @property
    def size(self) -> int: ...
    def curve(self, width: float | None = None) -> Any: ...


def trace_by_layer(layers: Mapping[str, Estimated]) -> Plot:
    largest = set(sorted(layers, key=lambda name: -abs(layers[name].value))[:_MOST_BARS])
    shown = {name: own for name, own in layers.items() if name in largest}
    plot, axes = figure(size=(5.5, 1 + 0.22 * len(shown)))
    errors = [own.error if math.isfinite(own.error) else 0 for own in shown.values()]
    axes.barh(range(len(shown)), [own.value for own in shown.values()], xerr=errors, capsize=2)
    axes.set_yticks(range(len(shown)), shown, parse_math=False)
    of_all = "" if len(shown) == len(layers) else f"; the {len(shown)} largest of {len(layers)} layers"
    axes.set(xlabel=f"trace ± standard error{of_all}", ylim=(len(shown) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    return plot


def heat_map(rows: Sequence[str], columns: Sequence[str], norms: np.ndarray) -> Plot:
    """Draw the norms on a logarithmic scale. Layers that are not coupled at all are grey."""
    cell = min(0.5, max(0.16, 7 / max(norms.shape)))
    margins = [0.07 * max(map(len, names)) for names in (rows, columns)]
    width = 1.6 + margins[0] + cell * min(max(len(columns), 3), _MOST_LABELS)
    height = 0.6 + margins[1] + cell * min(max(len(rows), 3), _MOST_LABELS)
    plot, axes = figure(size=(width, height))
    largest = norms.max() or 1.0
    least = norms[norms > 0].min(initial=largest)
    lowest = min(max(least, largest * _LEAST_SHOWN), largest / 10)
    colours = colormaps["viridis"].with_extremes(bad="lightgray")
    image = axes.imshow(np.ma.masked_equal(norms, 0), colours, LogNorm(lowest, largest), aspect="auto")
    label = "Frobenius norm of the block" + ("" if norms.all() else " (grey: zero)")
    plot.colorbar(image, label=label, extend="min" if least < lowest else "neither")
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        places = range(0, len(names), math.ceil(len(names) / _MOST_LABELS))
        axis.set_ticks(places, [names[place] for place in places], parse_math=False, fontsize="small")
    axes.tick_params("x", labelrotation=90)
    return plot


def densities(by_label: Mapping[str, Smoothable], width: float | None) -> Plot:
    plot, panels = figure(1, len(by_label), size=(0.8 + 3.8 * len(by_label), 3), squeeze=False, sharey=True)
    for axes, (label, own) in zip(panels[0], by_label.items(), strict=True):
        draw_density(axes, own, label, width, "C0")
        axes.fill_between(*own.curve(width), color="C0", alpha=0.15, linewidth=0)
        axes.label_outer()
    return plot


def draw_density(axes: Axes, own: Smoothable, label: str, width: float | None, colour: object) -> None:
    """Draw one density.

    The axis stops just below the height of a single eigenvalue, since the Gaussians' tails carry no information.
    """
    curve = own.curve(width)
    bottom = 0.03 / own.size * curve.density.max()
    limits = [bottom, 3 * curve.density.max(), *(() if axes.get_autoscaley_on() else axes.get_ylim())]
    axes.plot(*curve, color=colour, linewidth=1.2)
    axes.set(xlabel=label, ylabel="density", yscale="log", ylim=(min(limits), max(limits)))
    axes.spines[["top", "right"]].set_visible(False)
