"""Helpers for experiment scripts: a trainer without a run folder, parallel jobs, and figures with their numbers.

To train and to compare methods, use ``curvgan.train`` and ``curvgan.compare``. Import this module with
``from curvgan import studies``. It is not loaded by ``import curvgan``, since it needs Matplotlib and tyro.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import tyro
from matplotlib.figure import Figure

from curvgan._cli.compare import Compare
from curvgan._core.plots import draw_spectra, figure, picture_of
from curvgan._core.text import Table, as_text
from curvgan._runs.comparison.jobs import run_jobs
from curvgan._runs.loop.in_memory import builtin_trainer
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.recipes.optimizers import make_optimizer
from curvgan._runs.settings.fields import Settings
from curvgan.data._mixtures import shares_of_modes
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
    "shares_of_modes",
]


def compare(*words: object) -> dict[str, Any]:
    """Run the command ``curvgan compare`` from Python. ``curvgan.compare`` does the same with keywords.

    Args:
        *words: The command's flags and their values, one word each. They are converted to strings.

    Returns:
        The contents of ``compare.json``.

    Examples:
        >>> from curvgan import studies
        >>> words = "--model ipd --methods lola --steps 2 --seeds 1".split()
        >>> table = studies.compare(*words)["table"]  # It prints the table too.
        0 of 1 runs are done already...
    """
    command, unknown = tyro.cli(Compare, args=list(map(str, words)), return_unknown_args=True)
    command.unknown = unknown
    return command.compared().to_dict()


def publish(
    out: Path, name: str, plot: Figure, table: Table | Sequence[Table], numbers: object, device: str = "cpu"
) -> None:
    """Print a table, and save a figure together with its numbers and a description of the machine.

    Args:
        out: The folder to write to. It is created if necessary.
        name: The files are ``name.png`` and ``name.json``.
        plot: The figure.
        table: The table to print, or several.
        numbers: Any value that JSON can hold. It is saved under the key ``"results"``.
        device: The device that the numbers were measured on.

    Examples:
        >>> from pathlib import Path
        >>> from curvgan import studies
        >>> plot, axes = studies.figure()
        >>> studies.publish(Path("out"), "demo", plot, studies.Table(["run"], [["first"]]), {"loss": 0.5})
        run...Saved demo.png and demo.json in out
    """
    out.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "environment": environment(torch.device(device)), "results": numbers}
    (out / f"{name}.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    plot.savefig(out / f"{name}.png", dpi=90)
    tables = [table] if isinstance(table, Table) else table
    print(as_text([*tables, f"Saved {name}.png and {name}.json in {out}"], width=120))
