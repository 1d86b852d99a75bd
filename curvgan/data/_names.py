"""Finds the image that a name in a file of labels means."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from curvgan._core.errors import CurvganError

Parts = tuple[str, ...]


def _parts(name: str) -> Parts:
    """Split a path into parts that are the same whether Windows, macOS or Linux wrote it."""
    text = unicodedata.normalize("NFC", name.strip()).casefold().replace("\\", "/")
    return tuple(part for part in text.split("/") if part not in ("", "."))


class ImageNames:
    """A name may lack the file's suffix and its first folders, or have further folders before those under ``root``."""

    def __init__(self, images: Iterable[PurePath], root: PurePath) -> None:
        self._by_whole: dict[Parts, list[PurePath]] = {}
        self._by_ending: dict[Parts, list[PurePath]] = {}
        for image in dict.fromkeys(images):
            relative = image.relative_to(root) if image.is_relative_to(root) else image
            for parts in (_parts(relative.as_posix()), _parts(relative.with_suffix("").as_posix())):
                self._by_whole.setdefault(parts, []).append(image)
                for start in range(1, len(parts)):
                    self._by_ending.setdefault(parts[start:], []).append(image)

    def find(self, name: str) -> list[PurePath]:
        """Return the images that a name may mean. There are several if it is ambiguous."""
        parts = _parts(name)
        if found := self._by_whole.get(parts) or self._by_ending.get(parts):
            return found
        endings = (parts[start:] for start in range(1, len(parts)))
        return next((self._by_whole[ending] for ending in endings if ending in self._by_whole), [])

    def values_for(self, images: Sequence[PurePath], pairs: Iterable[Sequence[object]], file: PurePath) -> list[object]:
        """Each image's value, from pairs of a name and a value. Names of absent images are passed over."""
        values: dict[PurePath, object] = {}
        for name, value in pairs:
            found = self.find(str(name))
            if len(found) > 1:
                raise CurvganError(
                    f"{name!r} in {file} may be {found[0]} or {found[1]}. Write the names with their folders."
                )
            if found and value is not None and values.setdefault(found[0], value) != value:
                raise CurvganError(
                    f"{file} gives {found[0].name} two labels, {values[found[0]]!r} and {value!r}. Keep one."
                )
        if missing := list(dict.fromkeys(image for image in images if image not in values)):
            more = f" and {len(missing) - 1:,} more images" if len(missing) > 1 else ""
            raise CurvganError(f"{file} has no label for {missing[0]}{more}. Add the labels, or move the images away.")
        return [values[image] for image in images]
