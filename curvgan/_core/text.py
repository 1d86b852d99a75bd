"""Reports for terminals and notebooks, in which users' names stay plain text."""

import base64
import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from curvgan._core.files import write_atomically

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

# A spreadsheet runs a cell that starts with one of these as a formula, also inside quotes.
_FORMULA_STARTS = "=", "+", "-", "@"


class Table(NamedTuple):
    """A table to print.

    Attributes:
        headers: The columns' titles.
        rows: The cells of each row, as strings.
        labels: The number of leading columns that hold text. The others hold numbers, and are aligned to the right.

    Examples:
        >>> from curvgan import studies
        >>> table = studies.Table(["method", "score"], [["Adam", "0.05"]])
    """

    headers: Sequence[str]
    rows: Iterable[Sequence[str]]
    labels: int = 1


Block = str | Table
Record = Mapping[str, object]  # One row of a table, with its numbers unrounded.


class Report(ABC):
    @abstractmethod
    def _blocks(self, full: bool) -> Iterable[Block]: ...

    def text(self, *, full: bool = False, width: int | None = 80) -> str:
        """Return the report as it is printed.

        Args:
            full: Include the rows that a long table would leave out.
            width: The number of columns, or ``None`` for the terminal's width.

        Examples:
            >>> text = curvgan.profile(game, real, z).text(full=True, width=120)
        """
        return as_text(self._blocks(full), width)

    def __repr__(self) -> str:
        return self.text()

    def _plots(self) -> Iterable["Plot"]:
        """Return the figures that a notebook shows below the text."""
        return ()

    def _repr_html_(self) -> str:
        pictures = (base64.b64encode(plot.png()).decode() for plot in self._plots())
        images = (f'<img src="data:image/png;base64,{picture}" style="max-width:100%">' for picture in pictures)
        return "\n".join([*map(_as_html, self._blocks(False)), *images])


class TableReport(Report):
    """A report whose main table can be had as CSV."""

    @abstractmethod
    def _records(self) -> Iterable[Record]: ...

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return the report's main table as CSV, with unrounded numbers.

        Args:
            path: A file to write it to as well.

        Examples:
            >>> csv = curvgan.profile(game, real, z).to_csv("layers.csv")
        """
        return as_csv(self._records(), path)


def as_csv(records: Iterable[Record], path: str | Path | None = None) -> str:
    """Return records as CSV.

    Text is quoted, and gets an apostrophe in front if a spreadsheet would run it as a formula.
    """
    rows = list(records)
    buffer = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
    if path is not None:
        write_atomically(Path(path).expanduser(), lambda file: file.write(buffer.getvalue().encode()))
    return buffer.getvalue()


def _csv_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    return f"'{value}" if str(value).lstrip().startswith(_FORMULA_STARTS) else str(value)


def as_text(blocks: Iterable[Block], width: int | None = None) -> str:
    from rich.console import Console  # This is imported here to keep `import curvgan` light.

    console = Console(width=width, markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        for block in blocks:
            console.print(*([_as_rich(block)] if isinstance(block, Table) else ["\n" + block]))
    return "\n".join(line.rstrip() for line in capture.get().strip("\n").splitlines())


def _as_rich(table: Table) -> object:
    import rich.box
    import rich.table

    result = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
    for position, header in enumerate(table.headers):
        if position < table.labels:
            result.add_column(header, overflow="fold")  # A long name is wrapped, so that nothing is cut off.
        else:
            result.add_column(header, justify="right", no_wrap=True)
    for row in table.rows:
        result.add_row(*(cell if position < table.labels else f" {cell}" for position, cell in enumerate(row)))
    return result


def _as_html(block: Block) -> str:
    # Notebooks typeset $...$ as mathematics, except inside these classes.
    plain = 'class="tex2jax_ignore mathjax_ignore"'
    if isinstance(block, str):
        return f"<p {plain}>{escape(block).replace(chr(10), '<br>')}</p>"

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if position < block.labels else "right" for position in range(len(cells)))
        return "".join(
            f'<{tag} style="text-align:{side};white-space:pre">{escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )

    lines = [line("th", block.headers), *(line("td", row) for row in block.rows)]
    return f"<table {plain}>{''.join(f'<tr>{cells}</tr>' for cells in lines)}</table>"


def number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def milliseconds(value: float | None) -> str:
    return number(value, ",.0f" if value and value >= 100 else ".1f" if value and value >= 1 else ".2f")


def shape(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))
