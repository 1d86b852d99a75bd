"""Tables and consoles in which users' names stay plain text."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, **options)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> Table:
    """The first ``labels`` columns hold text, and the others numbers. Nothing is ever cut off."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        is_label = position < labels
        result.add_column(Text(header), justify="left" if is_label else "right", overflow="fold", no_wrap=not is_label)
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def milliseconds(value: float | None) -> str:
    return number(value, ",.0f" if value and value >= 100 else ".1f" if value and value >= 1 else ".2f")
