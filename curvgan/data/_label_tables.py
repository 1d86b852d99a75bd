"""A CSV or TSV file of file names and labels. The names of the images show where its table and its columns are."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan.data._images import Labels
from curvgan.data._labels import numbered
from curvgan.data._listing import SUFFIXES
from curvgan.data._names import ImageNames

TABLE_SUFFIXES = ".csv", ".tsv"
_DELIMITERS = ",;\t|"
_LABEL = re.compile(r"label|class|categor|target|^y$", re.IGNORECASE)
# The title of a column of labels ends in one of these words, or in one of them followed by "name" or "id".
_LABEL_TITLE = re.compile(
    r"(^|[^a-z])(labels?|class(es)?|categor(y|ies)|targets?)([^a-z]?(names?|id|idx|index|number))?$|^y$", re.IGNORECASE
)
_FILE = re.compile(r"file|image|img|path|name|(^|[^a-z])id$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})$", re.IGNORECASE)
_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "-"})

Rows = list[list[str]]


class LabelTable:
    """A file that may be a table of labels. Nothing is refused until ``labels`` is called, since a folder may hold
    other tables.

    Attributes:
        listed: How many of the images it names.
        is_named_as_labels: Whether the file's name suggests that it holds labels.
        is_meant_as_labels: Whether the file's name or a column's title suggests that.
    """

    def __init__(self, path: PurePath, content: bytes, names: ImageNames) -> None:
        self.path = path
        self._names = names
        self._unreadable: Exception | None = None
        try:
            text = content.decode("utf-8-sig")
            readings = [_rows(text, delimiter) for delimiter in _DELIMITERS if delimiter in text]
        except (UnicodeDecodeError, csv.Error) as error:
            self._unreadable = error
            readings = []
        counted = [(self._listed_by_column(rows), rows) for rows in readings]
        counts, rows = max(counted, key=lambda own: (max(own[0], default=0), len(own[0])), default=([], []))
        self.listed = max(counts, default=0)
        self._naming = [column for column, count in enumerate(counts) if count == self.listed > 0]
        start = next((n for n, row in enumerate(rows) if any(names.find(row[c]) for c in self._naming)), 0)
        self._header = _header_among(rows[:start], len(counts))
        self._rows = rows[start:]
        # A file that cannot be read may well be the one that is meant.
        self.is_named_as_labels = "label" in path.stem.lower() or self._unreadable is not None
        self.is_meant_as_labels = self.is_named_as_labels or any(map(_LABEL.search, self._header))

    def _listed_by_column(self, rows: Rows) -> list[int]:
        columns = zip(*rows, strict=True)
        return [len({image for cell in set(column) for image in self._names.find(cell)}) for column in columns]

    def labels(self, images: Sequence[PurePath], column: str | None = None) -> Labels:
        if self._unreadable is not None:
            raise CurvganError(
                f"Cannot read {self.path} ({self._unreadable}). Save it as CSV in UTF-8. {_or_folders()}"
            )
        if not self.listed:
            raise CurvganError(
                f"No column of {self.path} has the names of the images, such as {images[0].name}. It needs one of "
                f"those and one of labels, with commas, semicolons or tabs between them. {_or_folders()}"
            )
        named = self._column_of_names()
        rows = [row for row in self._rows if self._names.find(row[named])]
        if column is None and (classes := self._one_hot_classes(rows, named)) is not None:
            pairs = [(row[named], own) for row, own in zip(rows, classes, strict=True)]
            return numbered(np.array(self._names.values_for(images, pairs, self.path)), len(images), str(self.path))
        labelled = self._column_of_labels(rows, named, column)
        width = max((place + 1 for place, title in enumerate(self._header) if title), default=None)
        for row in (row for row in rows if width and any(row[width:])):
            raise CurvganError(
                f"In {self.path}, the row of {row[named]} has more cells than the header. Put quotes round a label "
                "that has the separator in it."
            )
        pairs = [(row[named], row[labelled]) for row in rows if row[labelled] not in _MISSING]
        values = list(map(str, self._names.values_for(images, pairs, self.path)))
        title = f", column {self._header[labelled]!r}" if self._header[labelled] else ""
        return numbered(self._of_one_kind(values), len(images), f"{self.path}{title}")

    def _column_of_names(self) -> int:
        """Return the column of file names.

        Row numbers and labels can look like the names of numbered images without their suffixes.
        """
        found = self._naming
        found = [column for column in found if any(_SUFFIX.search(row[column]) for row in self._rows)] or found
        found = [column for column in found if _FILE.search(self._header[column])] or found
        meanings = {tuple(tuple(self._names.find(row[column])) for row in self._rows) for column in found}
        if len(meanings) > 1:
            raise CurvganError(f"Several columns of {self.path} name the images. Remove all but one.")
        return found[0]

    def _one_hot_classes(self, rows: Rows, named: int) -> list[str] | None:
        """Return each row's class, if the table has a column for each class and a 1 in exactly one of them."""
        titled = [(column, title) for column, title in enumerate(self._header) if title and column != named]
        if len(titled) < 2 or any(re.fullmatch("labels?|class", title, re.IGNORECASE) for _, title in titled):
            return None
        marked = [[title for column, title in titled if row[column] not in ("0", "0.0")] for row in rows]
        is_binary = all(row[column] in ("0", "0.0", "1", "1.0") for row in rows for column, _ in titled)
        return [titles[0] for titles in marked] if is_binary and all(len(titles) == 1 for titles in marked) else None

    def _column_of_labels(self, rows: Rows, named: int, chosen: str | None) -> int:
        others = [column for column in range(len(self._header)) if column != named and any(row[column] for row in rows)]
        if chosen is not None:
            found = [column for column in others if self._header[column].casefold() == chosen.strip().casefold()]
        else:
            found = [column for column in others if _LABEL_TITLE.search(self._header[column])] or others
            found = [column for column in found if not _counts_rows([row[column] for row in rows])] or found
            found = [c for c in found if re.fullmatch("labels?|class", self._header[c], re.IGNORECASE)] or found
        if len(found) != 1:
            titles = ", ".join(repr(title) for title in self._header if title)
            fix = (
                f"Name one of {titles}, as in {flag('labels_from')} {self.path}:COLUMN."
                if titles
                else "Add a header row."
            )
            raise CurvganError(
                f"{self.path} has {'several columns' if found else 'no filled column'} for the labels. {fix}"
            )
        return found[0]

    def _of_one_kind(self, texts: Sequence[str]) -> np.ndarray:
        """Return the labels as numbers if they all are, since a spreadsheet may write the class 1 as 01, as 1.0 or as
        1,00.
        """
        if all(map(_NUMBER.fullmatch, texts)):
            return np.array([int(text) if text.isdecimal() else float(text.replace(",", ".")) for text in texts])
        spellings: dict[str, str] = {}
        for text in (text for text in texts if len(text) > 1):  # A single letter and its capital may be two classes.
            other = spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
            if other != text:
                raise CurvganError(f"{self.path} has the labels {other!r} and {text!r}. Spell each class one way.")
        return np.array(texts)


def _rows(text: str, delimiter: str) -> Rows:
    """Return the rows, padded to one length and with each cell's whitespace normalised."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [[" ".join(unicodedata.normalize("NFC", cell).split()) for cell in row] for row in reader]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _header_among(rows: Rows, width: int) -> list[str]:
    """Return the header row. There may be titles above it, and rows for missing images below it."""
    full = [row for row in rows if sum(map(bool, row)) > 1]
    full = [row for row in full if not any(_NUMBER.fullmatch(cell) or _SUFFIX.search(cell) for cell in row)]
    labelled = [row for row in full if any(map(_LABEL.search, row))]
    return (labelled or full or [[""] * width])[-1]


def _counts_rows(cells: Sequence[str]) -> bool:
    return len(set(cells)) == len(cells) and all(cell.isdecimal() for cell in cells)


def _or_folders() -> str:
    return f"If the folders are the classes, add {flag('labels_from')} folders."
