"""Pictures of samples, losses and spectra. They use no pyplot, so no window and no global state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from curvgan._errors import CurvganError

_GRID_COLUMNS = 8
_LEAST_TILE = 64


def figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (6, 4), **options: Any
) -> tuple[Figure, Any]:
    result = Figure(figsize=size, layout="constrained")
    return result, result.subplots(rows, columns, **options)


def plain(text: str) -> str:
    """Matplotlib typesets between dollar signs, and leaves a label that starts with an underscore out of a legend."""
    return "\u200a" * text.startswith("_") + text.replace("$", r"\$")


def picture_of(samples: object) -> Image.Image:
    """A grid of images in [-1, 1], or a scatter plot of points."""
    values = samples.detach().float().cpu().nan_to_num().numpy() if isinstance(samples, Tensor) else np.zeros(0)
    if values.ndim == 2 and values.shape[1] == 2:
        plot, axes = figure(size=(4, 4))
        axes.scatter(*values.T, s=3, alpha=0.4, linewidths=0)
        axes.set_aspect("equal", "datalim")
        return Image.frombytes("RGBA", *reversed(FigureCanvasAgg(plot).print_to_buffer()))
    values = values[:, None] if values.ndim == 3 else values
    if values.ndim != 4 or values.shape[1] not in (1, 3) or not values.size:
        raise CurvganError(
            "Setup's sample must return a tensor of images (count, 1 or 3, height, width) or points (count, 2)."
        )
    count, _, height, width = values.shape
    columns = min(count, _GRID_COLUMNS)
    grid = Image.new("RGB", (columns * (width + 1) + 1, math.ceil(count / columns) * (height + 1) + 1), "gray")
    for number, image in enumerate(((values.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)):
        tile = Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
        grid.paste(tile, (1 + number % columns * (width + 1), 1 + number // columns * (height + 1)))
    zoom = max(_LEAST_TILE // width, 1)
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)


def loss_curves(records: Sequence[Mapping[str, Any]]) -> Figure:
    plot, panels = figure(2, size=(7, 5), sharex=True)
    for axes, key in zip(panels, ("losses", "gradient_norms"), strict=True):
        for player in records[0]["losses"] if records else ():
            axes.plot(
                [r["step"] for r in records], [r[key][player] for r in records], linewidth=0.8, label=plain(player)
            )
    panels[0].set_ylabel("loss")
    panels[1].set(xlabel="step", ylabel="gradient norm")
    panels[1].set_yscale("symlog", linthresh=1e-3)
    if records:
        panels[0].legend(loc="upper right")
    return plot


def draw_spectra(axes: Axes, spectra: Mapping[str, np.ndarray]) -> None:
    """Eigenvalues in the complex plane."""
    axes.axhline(0, color="lightgray", zorder=0)
    axes.axvline(0, color="lightgray", zorder=0)
    for number, (label, values) in enumerate(spectra.items()):
        axes.scatter(values.real, values.imag, marker=".x+12"[number % 5], s=50, label=plain(label))
    axes.set(xlabel="real part", ylabel="imaginary part")
    axes.legend(fontsize="small")
