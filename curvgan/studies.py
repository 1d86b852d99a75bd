"""For experiments: comparisons, training without a run folder, many jobs at once, and figures with their numbers."""

import json
from pathlib import Path
from typing import Any

import torch
import tyro
from matplotlib.figure import Figure

from curvgan._cli.compare import Compare
from curvgan._comparison.jobs import run_jobs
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
    "compare",
    "draw_spectra",
    "figure",
    "make_optimizer",
    "picture_of",
    "publish",
    "run_jobs",
]


def compare(*words: object) -> dict[str, Any]:
    """Run ``curvgan compare`` with these words, and return what it writes into ``compare.json``."""
    command, unknown = tyro.cli(Compare, args=list(map(str, words)), return_unknown_args=True)
    command.unknown = unknown
    return command.compared().to_dict()


def publish(out: Path, name: str, plot: Figure, table: Table, numbers: Any, device: str = "cpu") -> None:
    """Print the table, and write ``name.png`` and ``name.json``."""
    out.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "environment": environment(torch.device(device)), "results": numbers}
    (out / f"{name}.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    plot.savefig(out / f"{name}.png", dpi=90)
    print(as_text([table, f"Saved {name}.png and {name}.json in {out}"], width=120))
