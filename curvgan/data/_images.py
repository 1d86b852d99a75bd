"""A collection of pictures, served as square tensors."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_PIXELS = 80_000_000
CACHE_BYTES = 1 << 30


class Labels(NamedTuple):
    """Each picture's class by number, each class's name, and where they were found."""

    numbers: np.ndarray
    names: tuple[str, ...]
    source: str


class Images:
    """Pictures that are cropped to their centre square and resized.

    They are cached if all of them fit in ``CACHE_BYTES``.
    """

    read_labels: Callable[[str | None], Labels]  # This takes the value of --labels-from.

    def __init__(self, count: int, read: Callable[[int], Image.Image | np.ndarray], size: int, channels: int) -> None:
        """``read`` returns a picture, or a channels-last array of bytes whose channels are not colours."""
        self.size = size
        self.channels = channels
        self._count = count
        self._read = read
        self.is_cached = count * size * size * channels <= CACHE_BYTES
        self._cache: dict[int, np.ndarray] = {}
        # What the reader found, for the user to see.
        self.source = ""
        self.found = ""
        self.files: Sequence[Path] = ()
        self.range: tuple[float, float] | None = None
        self.brightest: float | None = None  # This is set only if the values are bytes.
        self.reading = ""  # The reading options that affect the pixels. They are part of a run's digest of its data.

    def __len__(self) -> int:
        return self._count

    def take(self, indices: Iterable[int]) -> Tensor:
        """A float32 batch in [-1, 1]."""
        pixels = torch.from_numpy(np.stack([self.pixels(int(index)) for index in indices]))
        return pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1

    def pixels(self, index: int) -> np.ndarray:
        if index in self._cache:
            return self._cache[index]
        found = self._read(index)
        # Each channel is resized alone, since Pillow would treat the last one as transparency.
        if isinstance(found, np.ndarray):
            pictures = [Image.fromarray(channel) for channel in np.moveaxis(found, 2, 0)]
        else:
            pictures = [_opaque(found).convert("L" if self.channels == 1 else "RGB")]
        fitted = [ImageOps.fit(picture, (self.size, self.size), Image.Resampling.BICUBIC) for picture in pictures]
        pixels = np.dstack([np.asarray(picture) for picture in fitted])
        if self.is_cached:
            self._cache[index] = pixels
        return pixels


def _opaque(picture: Image.Image) -> Image.Image:
    """Put a white background behind a picture that has transparency."""
    if picture.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture
