"""Figures of traces, densities and eigenvalues."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from curvgan._core.plots import Plot, draw_spectra, figure, plain

if TYPE_CHECKING:
    from curvgan.analysis._density import Density
    from curvgan.analysis._survey import Survey
    from curvgan.analysis._trace import LayerTrace

SYMMETRIC = "eigenvalue of the symmetric part"
ROTATION = "rate of rotation"
_MOST_BARS = 40
_MOST_LABELS = 80
_LEAST_SHOWN = 1e-5  # A norm below this share of the largest may be mere rounding, and would use up the colours.
# The last tenth of this colour map is too pale on white.
_OVER_TRAINING = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))


def trace_by_layer(layers: Mapping[str, LayerTrace]) -> Plot:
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


def densities(by_label: Mapping[str, Density], width: float | None) -> Plot:
    plot, panels = figure(1, len(by_label), size=(0.8 + 3.8 * len(by_label), 3), squeeze=False, sharey=True)
    for axes, (label, own) in zip(panels[0], by_label.items(), strict=True):
        _draw_density(axes, own, label, width, "C0")
        axes.fill_between(*own.curve(width), color="C0", alpha=0.15, linewidth=0)
        axes.label_outer()
    return plot


def _draw_density(axes: Axes, own: Density, label: str, width: float | None, colour: object) -> None:
    """Draw one density.

    The axis stops just below the height of a single eigenvalue, since the Gaussians' tails carry no information.
    """
    curve = own.curve(width)
    bottom = 0.03 / own.size * curve.density.max()
    limits = [bottom, 3 * curve.density.max(), *(() if axes.get_autoscaley_on() else axes.get_ylim())]
    axes.plot(*curve, color=colour, linewidth=1.2)
    axes.set(xlabel=label, ylabel="density", yscale="log", ylim=(min(limits), max(limits)))
    axes.spines[["top", "right"]].set_visible(False)


def spectrum(eigenvalues: Mapping[str, np.ndarray], survey: Survey) -> Plot:
    plot, panels = figure(1, 3 if survey.density else 1, size=(12, 3.6) if survey.density else (6, 4), squeeze=False)
    draw_spectra(panels[0, 0], eigenvalues)
    if survey.density:
        _draw_density(panels[0, 1], survey.density.symmetric, SYMMETRIC, None, "C0")
        _draw_density(panels[0, 2], survey.density.rotation, ROTATION, None, "C0")
    return plot


def history(surveys: Mapping[int, Survey]) -> Plot:
    """The outermost eigenvalues in the plane and against the step; and then the traces and the two densities."""
    has_densities = all(survey.density for survey in surveys.values())
    plot = Plot(figsize=(12, 7) if has_densities else (11, 4), layout="constrained")
    panels = plot.subplot_mosaic("ppeett;sssrrr" if has_densities else "pe")
    colours = ScalarMappable(Normalize(min(surveys), max(surveys)), _OVER_TRAINING)
    draw_spectra(panels["p"], {})
    for step, survey in surveys.items():
        colour = _OVER_TRAINING(colours.norm(np.array(step)))
        panels["p"].scatter(survey.outermost.real, survey.outermost.imag, color=colour, s=18)
        if survey.density:
            _draw_density(panels["s"], survey.density.symmetric, SYMMETRIC, None, colour)
            _draw_density(panels["r"], survey.density.rotation, ROTATION, None, colour)
    beside = list(panels.values()) if has_densities else panels["p"]
    plot.colorbar(colours, ax=beside, label="step", ticks=MaxNLocator(integer=True), aspect=40, pad=0.01)
    _draw_edges(panels["e"], {step: survey.outermost for step, survey in surveys.items()})
    if has_densities:
        _draw_traces(panels["t"], surveys)
    return plot


def _draw_edges(axes: Axes, spectra: Mapping[int, np.ndarray]) -> None:
    axes.plot(list(spectra), [own.real.max() for own in spectra.values()], ".-", label="largest real part")
    axes.plot(list(spectra), [own.imag.max() for own in spectra.values()], ".-", label="fastest rotation")
    axes.plot(list(spectra), [own.real.min() for own in spectra.values()], ".-", label="smallest real part")
    largest = max(abs(own).max() for own in spectra.values())
    axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(largest or 1) - 2))
    _finish_over_steps(axes, "eigenvalue")


def _draw_traces(axes: Axes, surveys: Mapping[int, Survey]) -> None:
    for player in next(iter(surveys.values())).traces:
        traces = [survey.traces[player] for survey in surveys.values()]
        values = [own.value for own in traces]
        errors = [own.error for own in traces]
        axes.errorbar(list(surveys), values, errors, fmt=".-", capsize=2, label=plain(player))
    _finish_over_steps(axes, "trace of the player's Hessian")


def _finish_over_steps(axes: Axes, label: str) -> None:
    axes.axhline(0, color="lightgray", zorder=0)
    axes.autoscale()
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel="step", ylabel=label)
    axes.legend(fontsize="small")
