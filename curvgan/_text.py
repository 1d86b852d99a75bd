"""Reports for terminals and notebooks, in which users' names stay plain text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple


class Table(NamedTuple):
    """The first ``labels`` columns hold text, and the others numbers."""

    headers: Sequence[str]
    rows: Iterable[Sequence[str]]
    labels: int = 1


Block = str | Table


class Report(ABC):
    @abstractmethod
    def _blocks(self, full: bool) -> Iterable[Block]: ...

    def text(self, *, full: bool = False, width: int | None = 80) -> str:
        """The printed report. ``full`` leaves no row out, and a width of ``None`` is the terminal's."""
        return as_text(self._blocks(full), width)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return "\n".join(map(_as_html, self._blocks(False)))


def as_text(blocks: Iterable[Block], width: int | None = None) -> str:
    from rich.console import Console  # here, so that `import curvgan` stays light

    console = Console(width=width, markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        for block in blocks:
            console.print(*([_as_rich(block)] if isinstance(block, Table) else ["\n" + block]))
    return "\n".join(line.rstrip() for line in capture.get().strip("\n").splitlines())


def _as_rich(table: Table) -> Any:
    import rich.box
    import rich.table

    result = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
    for position, header in enumerate(table.headers):
        if position < table.labels:
            result.add_column(header, overflow="fold")  # nothing is ever cut off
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
