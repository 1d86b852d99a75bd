"""What the built-in models share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from curvgan._core.errors import CurvganError

SIZES = (16, 32, 64, 128)
_LABEL_WIDTH = 32


def require_sizes(model: str, **sizes: int) -> None:
    for name, value in sizes.items():
        if not isinstance(value, int) or value < 1:
            raise CurvganError(f"{model} needs a positive integer for {name}, not {value!r}.")


def doublings(model: str, size: int, classes: int | None, **sizes: int) -> int:
    """Check a model's sizes, and return how often the resolution doubles from 4x4 to the image's size."""
    if size not in SIZES:
        raise CurvganError(f"{model} has no image size {size!r}. Choose one of {SIZES}.")
    require_sizes(model, **sizes, **({} if classes is None else {"classes": classes}))
    return SIZES.index(size) + 2


def ends(latent: int, classes: int | None) -> tuple[int, int]:
    """The widths of a generator's first layer and of a discriminator's last."""
    return (latent + _LABEL_WIDTH, 1 + classes) if classes else (latent, 1)


def _require_labels(labels: Tensor | None, classes: int | None) -> None:
    if (labels is None) != (classes is None):
        raise CurvganError("A network takes labels if it was built with classes=, and only then. Give both or neither.")


class Generator(nn.Module):
    """With ``classes``, an embedding of the label joins the noise."""

    classes: int | None = None  # Modules that were pickled without this attribute read the default here.

    def __init__(self, layers: Iterable[nn.Module], latent_shape: tuple[int, ...], classes: int | None = None) -> None:
        super().__init__()
        self.main = nn.Sequential(*layers)
        self.latent_shape = latent_shape
        self.classes = classes
        if classes:
            self.embedding = nn.Embedding(classes, _LABEL_WIDTH)

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        _require_labels(labels, self.classes)
        if labels is not None:
            noise = torch.cat([noise, self.embedding(labels).view(len(noise), -1, *noise.shape[2:])], 1)
        return self.main(noise)


class Discriminator(nn.Module):
    """With ``classes``, the label's own logit is added to a shared one: a projection (Miyato and Koyama 2018)."""

    classes: int | None = None

    def __init__(self, layers: Iterable[nn.Module], classes: int | None = None) -> None:
        super().__init__()
        self.main = nn.Sequential(*layers)
        self.classes = classes

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        _require_labels(labels, self.classes)
        if labels is None:
            return self.main(images).flatten()
        logits = self.main(images).flatten(1)
        return logits[:, 0] + logits.gather(1, 1 + labels[:, None])[:, 0]
