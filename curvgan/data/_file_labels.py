"""The classes of image files: from StyleGAN's ``dataset.json``, from a table, or from their folders."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan.data._class_folders import from_folders
from curvgan.data._images import Labels
from curvgan.data._label_tables import TABLE_SUFFIXES, LabelTable
from curvgan.data._labels import numbered
from curvgan.data._listing import Entry, on_disk
from curvgan.data._names import ImageNames

LABEL_SUFFIXES = ".json", *TABLE_SUFFIXES
_MOST_BYTES = 1 << 28


def labels_of_files(images: Sequence[PurePath], files: Sequence[Entry], root: PurePath, chosen: str | None) -> Labels:
    """Find the images' labels.

    ``chosen`` is the value of ``--labels-from``. A file with several pages appears in ``images`` once for each.
    """
    if chosen == "folders":
        return from_folders(images, root)
    if chosen is not None:
        return _from_named_file(chosen, images, root)
    if listings := [entry for entry in files if entry.path.name.lower() == "dataset.json"]:
        found = [(entry, listing) for entry in listings if "labels" in (listing := _read_listing(entry))]
        _require_one([entry.path for entry, _ in found], root)
        if found:
            return _from_listing(*found[0], images)
    names = ImageNames(images, root)
    candidates = (entry for entry in files if entry.path.suffix.lower() in TABLE_SUFFIXES)
    tables = [LabelTable(entry.path, _content(entry), names) for entry in candidates]
    tables = [table for table in tables if table.listed or table.is_named_as_labels]
    tables = [table for table in tables if table.listed == len(set(images))] or tables
    tables = [table for table in tables if table.is_meant_as_labels] or tables
    _require_one([table.path for table in tables], root)
    if not tables:
        return from_folders(images, root)
    if not tables[0].is_meant_as_labels and len({image.parent for image in images}) > 1:
        raise CurvganError(
            f"{root} has folders, and also {tables[0].path.name}, which lists its images. Say which gives the "
            f"classes: {flag('labels_from')} folders, or {flag('labels_from')} {tables[0].path}:COLUMN."
        )
    return tables[0].labels(images)


def split_column(chosen: str) -> tuple[str, str | None]:
    """``table.csv:column`` names one column of a table."""
    file, _, column = chosen.rpartition(":")
    return (file, column) if file.lower().endswith(TABLE_SUFFIXES) else (chosen, None)


def _from_named_file(chosen: str, images: Sequence[PurePath], root: PurePath) -> Labels:
    file, column = split_column(chosen)
    (entry,) = on_disk([Path(file)])
    if file.lower().endswith(".json"):
        return _from_listing(entry, _read_listing(entry), images, root)
    return LabelTable(entry.path, _content(entry), ImageNames(images, root)).labels(images, column)


def _require_one(paths: Sequence[PurePath], root: PurePath) -> None:
    if len(paths) > 1:
        raise CurvganError(
            f"{root} holds several files of labels: {', '.join(map(str, paths))}. Name one with {flag('labels_from')}."
        )


def _content(entry: Entry) -> bytes:
    try:
        with entry.open() as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise CurvganError(
            f"Cannot read {entry.path}: {error.strerror}. Check the path and its permissions."
        ) from error
    if len(content) > _MOST_BYTES:
        raise CurvganError(f"{entry.path} is larger than {_MOST_BYTES >> 20} MiB. Keep only names and labels in it.")
    return content


def _read_listing(entry: Entry) -> dict[str, object]:
    try:
        listing = json.loads(_content(entry))
    except ValueError as error:
        raise CurvganError(f"{entry.path} is not valid JSON ({error}). Fix it, or move it away.") from error
    return listing if isinstance(listing, dict) else {}


def _from_listing(
    entry: Entry, listing: dict[str, object], images: Sequence[PurePath], root: PurePath | None = None
) -> Labels:
    """Read labels from a ``dataset.json``.

    Its file names are relative to its own folder, unless a ``root`` is given.
    """
    pairs = listing.get("labels")
    if not pairs:
        raise CurvganError(f"{entry.path} says that these images have no labels. Leave out {flag('labels')}.")
    pairs = list(pairs.items()) if isinstance(pairs, dict) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise CurvganError(f'{entry.path} must hold pairs, as in {{"labels": [["00000/img00000000.png", 6], ...]}}.')
    values = ImageNames(images, root or entry.path.parent).values_for(images, pairs, entry.path)
    try:
        return numbered(np.array(values), len(images), str(entry.path))
    except (TypeError, ValueError) as error:
        raise CurvganError(f"The labels in {entry.path} are of several forms. Give each image one integer.") from error
