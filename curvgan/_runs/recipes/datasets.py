"""The data of the built-in models. It is opened on first use, so a run's networks load without it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curvgan import data
from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._runs.settings.fields import MIXTURES, Settings
from curvgan._runs.store.migrations import range_rule_of
from curvgan.data import _ranges
from curvgan.data._listing import spread
from curvgan.data._sample import CLASS_NAMES, resized

if TYPE_CHECKING:
    from curvgan.data._images import Images, Labels

_MOST_CLASSES_SHOWN = 100

# Chooses indices, given the number of samples that are available and the number that are wanted.
Pick = Callable[[int, int], Tensor]


def at_random(available: int, count: int) -> Tensor:
    """Repeats in a batch are avoided where that is cheap and possible."""
    return torch.randperm(available)[:count] if count <= available <= 100_000 else torch.randint(available, (count,))


def in_order(available: int, count: int) -> Tensor:
    return torch.arange(count) % available


class Dataset:
    """The data of a built-in model. With ``label``, only that class of the shipped images is used."""

    def __init__(self, name: str, settings: Settings, pick: Pick, label: int | None = None) -> None:
        self._name = name
        self._settings = settings
        self._pick = pick
        self._label = label
        self._size = settings.image_size or 0
        self.is_own = name not in ("sample", *MIXTURES)

    @cached_property
    def images(self) -> "Images":
        # This is imported here so that `import curvgan` does not load Pillow.
        from curvgan.data._sources import open_images

        settings = self._settings
        rule = range_rule_of(settings) or _ranges.obvious
        return open_images(self._name, self._size, settings.channels, rule, has_alpha=settings.alpha_channel)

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
        """Draw ``count`` samples, and return the given rows of them."""
        if self._name in MIXTURES:
            return data.mixture(self._name, count)[rows]
        return self._take(self._pick(len(self), count)[rows].tolist())

    @cached_property
    def _own_labels(self) -> "Labels":
        return self.images.read_labels(self._settings.labels_from)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._own_labels.names if self.is_own else CLASS_NAMES

    @property
    def class_counts(self) -> tuple[int, ...]:
        return tuple(self.labels.bincount().tolist())

    @cached_property
    def labels(self) -> Tensor:
        if (stored := self._settings.classes) not in (None, len(self.class_names)):
            raise CurvganError(
                f"The model is for {stored} classes, and {self._name} has {len(self.class_names)}. "
                "Use data with as many."
            )
        return torch.from_numpy(self._own_labels.numbers) if self.is_own else data.fashion_mnist()[1]

    def labelled(self, count: int, rows: slice) -> tuple[Tensor, Tensor]:
        chosen = self._pick(len(self), count)[rows]
        return self._take(chosen.tolist()), self.labels[chosen]

    def shuffled(self, at_a_time: int) -> Iterator[Tensor]:
        """Every image once, always in the same order."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0), device="cpu")
        return (self._take(part.tolist()) for part in order.split(at_a_time))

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
        black, white = (self.is_own and self.images.range) or _ranges.BYTES
        text = (
            f"Read {len(self):,} image{'s' * (len(self) != 1)} from {source}: {found}. {black:g} is black and "
            f"{white:g} white. They become {self.channels}x{self._size}x{self._size}."
        )
        if self.is_own and white == 255 and 0 < (brightest := self.images.brightest or 0) < _ranges.DIM:
            text += f" They are nearly black. If they are maps of classes, add {flag('pixel_range')} 0 {brightest:g}."
        return f"{text}\n{self._described_classes()}" if self._settings.labels else text

    def _described_classes(self) -> str:
        classes = [f"{name!r} {count:,}" for name, count in zip(self.class_names, self.class_counts, strict=True)]
        source = f", from {self._own_labels.source}" if self.is_own else ""
        rest = "; config.json has the rest" if len(classes) > _MOST_CLASSES_SHOWN else ""
        return (
            f"The {len(classes):,} classes and their counts{source}: {', '.join(classes[:_MOST_CLASSES_SHOWN])}{rest}."
        )
