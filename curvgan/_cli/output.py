"""Progress, headings and JSON files."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from curvgan._core.files import writing


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Show a bar on standard error. It is redrawn only on a report, since a refresh thread would disturb timings."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task("starting", total=1.0)
        yield lambda label, fraction: bar.update(task, description=label, completed=fraction, refresh=True)
        bar.update(task, description="done", completed=1.0)


def heading(header: Mapping[str, Any]) -> str:
    machine = header["environment"]
    batch = "" if header["batch_size"] is None else f", batch {header['batch_size']}"
    threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
    return f"{header['model']}{batch}, {header['dtype']}, on {machine['hardware']}{threads}, torch {machine['torch']}"


def write_json(path: Path | None, content: Mapping[str, object]) -> None:
    if path is not None:
        with writing(path):
            path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
