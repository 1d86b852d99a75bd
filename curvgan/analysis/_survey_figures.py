"""Figures of a game's eigenvalues and densities, at one point and over training."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from curvgan._core.plots import Plot, draw_spectra, figure, plain
from curvgan.analysis._figures import ROTATION, SYMMETRIC, draw_density
from curvgan.analysis._survey import Survey

# The last tenth of this colour map is too pale on white.
_OVER_TRAINING = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))


def spectrum(eigenvalues: Mapping[str, np.ndarray], survey: Survey) -> Plot:
    plot, panels = figure(1, 3 if survey.density else 1, size=(12, 3.6) if survey.density else (6, 4), squeeze=False)
    draw_spectra(panels[0, 0], eigenvalues)
    if survey.density:
        draw_density(panels[0, 1], survey.density.symmetric, SYMMETRIC, None, "C0")
        draw_density(panels[0, 2], survey.density.rotation, ROTATION, None, "C0")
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
            draw_density(panels["s"], survey.density.symmetric, SYMMETRIC, None, colour)
            draw_density(panels["r"], survey.density.rotation, ROTATION, None, colour)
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
