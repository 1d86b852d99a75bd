"""Figures, and pictures of samples and losses. They use no pyplot, so no window and no global state."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._core.metrics import Metrics

_GRID_COLUMNS = 8
_LEAST_TILE = 64
_MOST_PANELS = 12
_Series = Literal["losses", "gradient_norms", "aux"]
MOST_PLOTTED = 2000  # A curve shows at most this many steps.


class Plot(Figure):
    """A Matplotlib figure that shows in a notebook without pyplot, and whose PDF has fonts that publishers accept."""

    def savefig(self, *args: Any, **options: Any) -> None:
        # Matplotlib's default is Type 3 fonts, which the checkers of many conferences refuse.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **options)

    def png(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def figure(rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (6, 4), **options: Any) -> tuple[Plot, Any]:
    """Create a Matplotlib figure with a grid of axes, without using pyplot.

    Args:
        rows: The number of rows of axes.
        columns: The number of columns of axes.
        size: The figure's width and height, in inches.
        **options: These are passed to ``Figure.subplots``.

    Returns:
        The figure, and its axes as ``Figure.subplots`` returns them.

    Examples:
        >>> from curvgan import studies
        >>> plot, (left, right) = studies.figure(1, 2)
    """
    result = Plot(figsize=size, layout="constrained")
    return result, result.subplots(rows, columns, **options)


def plain(text: str) -> str:
    """Escape a label. Matplotlib typesets text between dollar signs, and hides legend labels that start with an
    underscore.
    """
    return "\u200a" * text.startswith("_") + text.replace("$", r"\$")


def is_drawable(samples: object) -> bool:
    """Whether these are images, or points in the plane."""
    if not isinstance(samples, Tensor) or not samples.numel():
        return False
    shape = samples.shape
    return (len(shape) == 2 and shape[1] == 2) or len(shape) == 3 or (len(shape) == 4 and shape[1] <= 4)


def _as_array(samples: Tensor) -> np.ndarray:
    if not is_drawable(samples):
        raise CurvganError(
            "Setup's sample must return a tensor of images (count, 1 to 4, height, width) or points (count, 2)."
        )
    values = samples.detach().float().cpu().nan_to_num().numpy()
    # Two or four channels are not colours, so they are drawn side by side in grey.
    if values.ndim == 4 and values.shape[1] in (2, 4):
        values = np.concatenate(list(values.swapaxes(0, 1)), 2)
    return values[:, None] if values.ndim == 3 else values


def tiles_of(images: Tensor) -> list[Image.Image]:
    pixels = ((_as_array(images).clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)
    return [Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)) for image in pixels]


def picture_of(samples: Tensor) -> Image.Image:
    """Draw samples as one picture.

    Args:
        samples: Images in [-1, 1], which are laid out in a grid, or points in the plane, which become a scatter plot.

    Returns:
        A Pillow image.

    Examples:
        >>> from curvgan import studies
        >>> studies.picture_of(real).save("real.png")
    """
    values = _as_array(samples)
    if values.ndim == 2:
        return Image.frombytes("RGBA", *reversed(FigureCanvasAgg(figure_of(samples)).print_to_buffer()))
    count, _, height, width = values.shape
    columns = min(count, _GRID_COLUMNS * max(math.isqrt(count) // _GRID_COLUMNS, 1))
    grid = Image.new("RGB", (columns * (width + 1) + 1, math.ceil(count / columns) * (height + 1) + 1), "gray")
    for number, tile in enumerate(tiles_of(samples)):
        grid.paste(tile, (1 + number % columns * (width + 1), 1 + number // columns * (height + 1)))
    zoom = max(_LEAST_TILE // width, 1)
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)


def figure_of(samples: Tensor) -> Plot:
    """Draw the picture of ``picture_of`` as a Matplotlib figure."""
    plot, axes = figure(size=(4, 4))
    if (values := _as_array(samples)).ndim == 2:
        axes.scatter(*values.T, s=3, alpha=0.4, linewidths=0)
        axes.set_aspect("equal", "datalim")
    else:
        axes.imshow(picture_of(samples), interpolation="none")
        axes.set_axis_off()
    return plot


def thinned(records: Sequence[Metrics]) -> Sequence[Metrics]:
    """Keep every n-th record.

    An odd n keeps a lazy penalty, as on every 16th step, from being in all kept records or none.
    """
    return records[:: len(records) // MOST_PLOTTED // 2 * 2 + 1]


def loss_curves(records: Sequence[Metrics]) -> Plot:
    """Plot the losses and the gradient norms. Each entry of ``aux`` has its own scale, so it gets its own panel."""

    def names(key: _Series) -> list[str]:
        return list(dict.fromkeys(name for record in records for name in record.get(key, ())))

    def draw(axes: Axes, key: _Series, name: str) -> None:
        own = [(r["step"], value) for r in records if (value := r.get(key, {}).get(name)) is not None]
        axes.plot(*zip(*own, strict=True), linewidth=0.8, label=plain(name))

    extra = names("aux")[:_MOST_PANELS]
    heights = [2, 2, *[1] * len(extra)]
    plot, panels = figure(len(heights), size=(7, 1.25 * sum(heights)), sharex=True, height_ratios=heights)
    for player in names("losses"):
        draw(panels[0], "losses", player)
        draw(panels[1], "gradient_norms", player)
    for axes, name in zip(panels[2:], extra, strict=True):
        draw(axes, "aux", name)
        axes.set_title(plain(name), loc="left", fontsize="small")
    panels[0].set_ylabel("loss")
    panels[1].set_ylabel("gradient norm")
    panels[1].set_yscale("symlog", linthresh=1e-3)
    panels[-1].set_xlabel("step")
    if names("losses"):
        panels[0].legend(loc="upper right")
    return plot


def draw_spectra(axes: Axes, spectra: Mapping[str, np.ndarray]) -> None:
    """Plot eigenvalues in the complex plane.

    Args:
        axes: The Matplotlib axes to draw on.
        spectra: Arrays of eigenvalues, by their label in the legend.

    Examples:
        >>> from curvgan import studies
        >>> plot, axes = studies.figure()
        >>> studies.draw_spectra(axes, {"Jacobian": curvgan.analysis.eigenvalues(point.jacobian())})
    """
    axes.axhline(0, color="lightgray", zorder=0)
    axes.axvline(0, color="lightgray", zorder=0)
    for number, (label, values) in enumerate(spectra.items()):
        axes.scatter(values.real, values.imag, marker=".x+12"[number % 5], s=50, label=plain(label))
    axes.set(xlabel="real part", ylabel="imaginary part")
    if spectra:
        axes.legend(fontsize="small")
