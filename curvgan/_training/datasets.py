"""The data of the built-in models. It is opened on first use, so a run's networks load without it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curvgan import data
from curvgan._errors import CurvganError
from curvgan._training.settings import MIXTURES, Settings
from curvgan.data import _ranges
from curvgan.data._listing import spread
from curvgan.data._sample import resized

if TYPE_CHECKING:
    from curvgan.data._images import Images

# Chooses so many out of so many.
Pick = Callable[[int, int], Tensor]


def at_random(available: int, count: int) -> Tensor:
    """Repeats in a batch are avoided where that is cheap and possible."""
    return torch.randperm(available)[:count] if count <= available <= 100_000 else torch.randint(available, (count,))


def in_order(available: int, count: int) -> Tensor:
    return torch.arange(count) % available


class Dataset:
    """``label`` keeps one class of the shipped sample."""

    def __init__(self, name: str, settings: Settings, pick: Pick, label: int | None = None) -> None:
        self._name, self._settings, self._pick, self._label = name, settings, pick, label
        self._size, self.is_own = settings.image_size or 0, name not in ("sample", *MIXTURES)

    @cached_property
    def images(self) -> "Images":
        from curvgan.data._sources import open_images  # here, so that `import curvgan` loads no Pillow

        settings = self._settings
        rule = settings.pixel_range or (_ranges.narrowest if settings.conventions == 1 else _ranges.obvious)
        return open_images(self._name, self._size, settings.channels, rule)

    @cached_property
    def _sample(self) -> Tensor:
        pictures, labels = data.fashion_mnist()
        return pictures if self._label is None else pictures[labels == self._label]

    @property
    def channels(self) -> int:
        return self._settings.channels or (self.images.channels if self.is_own else 1)

    def __len__(self) -> int:
        return len(self.images if self.is_own else self._sample)

    def draw(self, count: int, rows: slice = slice(None)) -> Tensor:
        """The chosen rows of so many samples."""
        if self._name in MIXTURES:
            return data.mixture(self._name, count)[rows]
        return self._take(self._pick(len(self), count)[rows].tolist())

    @cached_property
    def labels(self) -> Tensor:
        labels = torch.from_numpy(self.images.read_labels()) if self.is_own else data.fashion_mnist()[1]
        if (stored := self._settings.classes) not in (None, found := int(labels.max()) + 1):
            raise CurvganError(
                f"The model is for {stored} classes, and {self._name} has {found}. Use data with as many."
            )
        return labels

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def labelled(self, count: int, rows: slice) -> tuple[Tensor, Tensor]:
        chosen = self._pick(len(self), count)[rows]
        return self._take(chosen.tolist()), self.labels[chosen]

    def preview(self, count: int) -> Tensor:
        return self.draw(2048) if self._name in MIXTURES else self._take(list(spread(range(len(self)), count)))

    def _take(self, indices: list[int]) -> Tensor:
        return self.images.take(indices) if self.is_own else resized(self._sample[indices], self._size, self.channels)

    def files(self) -> list[Path]:
        return list(self.images.files) if self.is_own else []

    def describe(self) -> str:
        if self._name in MIXTURES:
            return f"Points are drawn from the {self._name} of Gaussians."
        source, found = (
            (self.images.source, self.images.found) if self.is_own else ("the shipped Fashion-MNIST", "28x28")
        )
        black, white = (self.is_own and self.images.range) or (0, 255)
        return (
            f"Read {len(self):,} image{'s' * (len(self) != 1)} from {source}: {found}. {black:g} is black and "
            f"{white:g} white. They become {self.channels}x{self._size}x{self._size}"
            + (f", in {self.classes} classes." if self._settings.labels else ".")
        )
