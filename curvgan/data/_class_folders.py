"""Classes from folders, as torchvision's ``ImageFolder`` takes them: those under the root, whatever lies deeper."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan.data._images import Labels
from curvgan.data._labels import WAYS, numbered

_SPLIT = r"(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)"
_IS_SPLIT = re.compile(_SPLIT, re.IGNORECASE)
_NAMES_A_SPLIT = re.compile(rf"(^|[^a-z]){_SPLIT}(set|data)?($|[^a-z])", re.IGNORECASE)


def from_folders(images: Sequence[PurePath], root: PurePath) -> Labels:
    """Return each image's class from its folder.

    A level of folders is skipped if it has only one folder, as an archive's top level often does, or only splits such
    as ``train``.
    """
    folders = [image.relative_to(root).parent.parts for image in images]
    level = 0
    while True:
        _refuse_strays(images, folders, level, root)
        names = [unicodedata.normalize("NFC", own[level]) for own in folders]
        if len(set(names)) > 1 and not all(map(_NAMES_A_SPLIT.search, set(names))):
            break
        level += 1
    for name, own in zip(names, folders, strict=True):
        if _IS_SPLIT.fullmatch(name) and len(own) > level + 1:
            raise CurvganError(
                f"{root.joinpath(*own[: level + 1])} looks like a split with classes of its own, and "
                f"{min(set(names) - {name})!r} beside it like a class. Give the split as {flag('data')}, or rename it."
            )
    _refuse_differing_splits(names, [own[:level] for own in folders], root)
    return numbered(np.array(names), len(images), f"the folders of {root}")


def _refuse_strays(images: Sequence[PurePath], folders: Sequence[Sequence[str]], level: int, root: PurePath) -> None:
    strays = list(dict.fromkeys(image for image, own in zip(images, folders, strict=True) if len(own) <= level))
    if len(strays) == len(set(images)):
        raise CurvganError(f"{flag('labels')} needs 2 classes or more, and {root} has no folders for them. {WAYS}")
    if strays:
        more = f" and {len(strays) - 1:,} more images lie" if len(strays) > 1 else " lies"
        raise CurvganError(
            f"{strays[0]}{more} in no class's folder. Move each into one or away, or give a subfolder as "
            f"{flag('data')}."
        )


def _refuse_differing_splits(names: Sequence[str], splits: Sequence[Sequence[str]], root: PurePath) -> None:
    """Raise if the splits have different classes.

    A test split often keeps its unlabelled images in a folder that is not a class.
    """
    classes: dict[Sequence[str], set[str]] = {}
    for name, split in zip(names, splits, strict=True):
        classes.setdefault(split, set()).add(name)
    fullest = max(classes, key=lambda split: len(classes[split]))
    for split, own in classes.items():
        if extra := own - classes[fullest]:
            raise CurvganError(
                f"{root.joinpath(*split)} has the folder {min(extra)!r}, and {root.joinpath(*fullest)} has no such "
                f"class. Give one split as {flag('data')}, or give them the same classes."
            )
