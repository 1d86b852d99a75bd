"""Flags and output that the benchmarks share. It needs nothing beyond torch, so it runs on bare GPU machines."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from curvgan.measure import environment

Record = Mapping[str, str | float | None]


def parser(description: str | None, *, cpu_batch: int | None, gpu_batch: int | None) -> argparse.ArgumentParser:
    gpu = torch.cuda.is_available()
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    result.add_argument("--device", type=torch.device, default="cuda" if gpu else "cpu", help="where to run")
    if cpu_batch is not None:
        result.add_argument("--batch-size", type=int, default=gpu_batch if gpu else cpu_batch, help="images in a batch")
    result.add_argument("--rounds", type=int, default=50 if gpu else 9, help="timed turns for each contestant")
    result.add_argument("--json", type=Path, help="also write the results and the environment here")
    return result


def publish(settings: argparse.Namespace, tables: Mapping[str, Sequence[Record]]) -> None:
    """Print Markdown tables, ready for the docs."""
    context: dict[str, Any] = environment(settings.device)
    context |= {key: value for key, value in vars(settings).items() if key not in ("device", "json")}
    print(", ".join(f"{key} {value}" for key, value in context.items()))
    for title, records in tables.items():
        keys = list(dict.fromkeys(key for record in records for key in record))
        lines = [keys, ["---"] * len(keys), *([_cell(record.get(key)) for key in keys] for record in records)]
        print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    if settings.json:
        settings.json.parent.mkdir(parents=True, exist_ok=True)
        settings.json.write_text(json.dumps({"format_version": 1, "environment": context, "tables": tables}, indent=2))


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}" if value >= 0.1 or value == 0 else f"{value:.1e}"
    return "" if value is None else str(value)
