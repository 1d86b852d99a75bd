"""For experiments: training without a run folder, running many jobs, and saving a figure with its numbers."""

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

from curvgan._plots import draw_spectra, figure, picture_of
from curvgan._text import Table, as_text
from curvgan._training.builtin import builtin_trainer
from curvgan._training.optimizers import make_optimizer
from curvgan._training.settings import Settings
from curvgan._training.trainer import Trainer
from curvgan.measure import environment

__all__ = [
    "Settings",
    "Table",
    "Trainer",
    "builtin_trainer",
    "draw_spectra",
    "figure",
    "make_optimizer",
    "picture_of",
    "publish",
    "run_jobs",
]

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_jobs(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """In order. Several workers are processes with one thread each."""
    bar: Any = {"total": len(jobs), "description": "running", "console": Console(stderr=True)}
    if workers == 1:
        return list(track(map(work, jobs), **bar))
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return list(track(pool.map(work, jobs), **bar))


def publish(out: Path, name: str, plot: Figure, table: Table, numbers: Any, device: str = "cpu") -> None:
    """Print the table, and write ``name.png`` and ``name.json``."""
    out.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "environment": environment(torch.device(device)), "results": numbers}
    (out / f"{name}.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    plot.savefig(out / f"{name}.png", dpi=90)
    print(as_text([table, f"Saved {name}.png and {name}.json in {out}"], width=120))
