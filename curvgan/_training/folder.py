"""A run's folder. Each file is replaced in one step, so a kill at any moment leaves a run that resumes."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from curvgan._errors import CurvganError
from curvgan._training.settings import Settings

FORMAT_VERSION = 1


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise CurvganError(f"There is no checkpoint at {path}. Name a run's folder or its checkpoint.pt.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise CurvganError(
            f"{path} is damaged or is no checkpoint ({type(error).__name__}). Restore a copy."
        ) from error
    _require_known(stored, path, "players")
    return stored


def settings_from(stored: Mapping[str, Any], path: Path) -> Settings:
    known = {field.name for field in dataclasses.fields(Settings)}
    if unknown := set(stored) - known - {"format_version"}:
        raise CurvganError(
            f"{path} has unknown settings: {', '.join(sorted(unknown))}. Remove them, or upgrade curvgan."
        )
    values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items() if key in known}
    return Settings(**values)


def _require_known(stored: Any, path: Path, key: str) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version is not None and version != FORMAT_VERSION:
        raise CurvganError(f"{path} has format version {version!r}, which needs a later curvgan. Upgrade it.")
    if version is None or key not in stored:
        raise CurvganError(f"{path} was not written by curvgan train. Name a run's own folder.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics, self.checkpoint, self.curves = (
            path / name for name in ("config.json", "metrics.jsonl", "checkpoint.pt", "losses.png")
        )
        self.samples, self.tensorboard = path / "samples", path / "tensorboard"

    def own_files(self) -> list[Path]:
        """The checkpoint comes first, so that a deletion cut short leaves no run that seems whole."""
        single = [self.checkpoint, self.config, self.metrics, self.curves]
        return [*filter(Path.exists, single), *self.samples.glob("step_*.png"), *self.tensorboard.glob("events.out.*")]

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.samples.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise CurvganError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise CurvganError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from error
        with lock:
            yield

    def read_settings(self) -> Settings:
        if not self.config.is_file():
            raise CurvganError(f"There is no run in {self.path} to resume. Check --out, or leave out --resume.")
        try:
            stored = json.loads(self.config.read_bytes())
        except ValueError as error:
            raise CurvganError(f"{self.config} is not valid JSON ({error}). Undo the edit.") from error
        _require_known(stored, self.config, "optimizer")
        return settings_from(stored, self.config)

    def write_settings(self, settings: Settings) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}, indent=2) + "\n"
        write_atomically(self.config, lambda file: file.write(text.encode()))

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        write_atomically(self.checkpoint, lambda file: torch.save({"format_version": FORMAT_VERSION, **state}, file))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Without the line that a kill cut short."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records

    def cut_metrics(self, last_step: int) -> None:
        """Steps after the checkpoint will be taken again."""
        lines = [json.dumps(record) + "\n" for record in self.read_metrics() if record["step"] <= last_step]
        write_atomically(self.metrics, lambda file: file.write("".join(lines).encode()))

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
