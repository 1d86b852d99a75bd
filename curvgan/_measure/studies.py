"""What the experiments share: running many jobs, and saving a figure with its numbers."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

from curvgan._measure.meters import environment
from curvgan._text import Table, as_text

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_jobs(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """In order. Several workers are processes with one thread each."""
    bar: Any = {"total": len(jobs), "description": "running", "console": Console(stderr=True)}
    if workers == 1:
        return list(track(map(work, jobs), **bar))
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return list(track(pool.map(work, jobs), **bar))


def publish(out: Path, name: str, figure: Figure, table: Table, numbers: Any, device: str = "cpu") -> None:
    """Print the table, and write ``name.png`` and ``name.json``."""
    out.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "environment": environment(torch.device(device)), "results": numbers}
    (out / f"{name}.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    figure.savefig(out / f"{name}.png", dpi=90)
    print(as_text([table, f"Saved {name}.png and {name}.json in {out}"], width=120))
