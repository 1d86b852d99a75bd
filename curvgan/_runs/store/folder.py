"""A run's folder. Each file is replaced in one step, so a kill at any moment leaves a run that resumes."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import torch

from curvgan._core.errors import CurvganError, UsageError
from curvgan._core.files import write_atomically, writing
from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._runs.settings.fields import Settings, as_stored
from curvgan._runs.store import formats

EVENTS_SUFFIX = ".curvgan"
_SUCCESSOR = "new-run.curvgan"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics, self.checkpoint, self.curves, self.data_picture = (
            path / name for name in ("config.json", "metrics.jsonl", "checkpoint.pt", "losses.png", "data.png")
        )
        self.samples = path / "samples"
        self.points = path / "points.npz"  # Only a comparison's trials have this.
        self.snapshots = path / "snapshots"
        self.tensorboard = path / "tensorboard"
        self.superseded = path / "superseded"
        self._successor = path / _SUCCESSOR
        self._scratch = path / f".{_SUCCESSOR}.partial"

    def sample_at(self, step: int) -> Path:
        return self.samples / f"step_{step:07d}.png"

    def snapshot_at(self, step: int) -> Path:
        return self.snapshots / f"step_{step:07d}.pt"

    def kept(self) -> dict[int, Path]:
        """The snapshots, by step."""
        return _numbered(self.snapshots, ".pt")

    def own_files(self) -> list[Path]:
        """Return the files of the run in this folder.

        Raise if a file has one of a run's names but was not written by curvgan.
        """
        run = self.current()
        files = run.named_files()
        config = formats.owner_of(run.config)
        checkpoint = formats.owner_of(run.checkpoint)
        foreign = [path for path, ours in ((run.config, config), (run.checkpoint, checkpoint)) if ours is False]
        if foreign := foreign or ([] if config or checkpoint else files):
            raise UsageError(
                f"{foreign[0]} was not written by curvgan train, so it is neither replaced nor deleted. Choose "
                f"another {flag('out')}, or move it away."
            )
        return files

    def named_files(self) -> list[Path]:
        """Return the files that have a run's names, whoever wrote them."""
        # Format 1 did not mark its event files with a suffix.
        logged = (formats.owner_of(self.config) or {}).get("tensorboard")
        events = self.tensorboard.glob("events.out.*" + ("" if logged else EVENTS_SUFFIX))
        single = filter(os.path.lexists, (self.metrics, self.curves, self.data_picture, self.checkpoint, self.config))
        return [*events, *_numbered(self.samples, ".png").values(), *self.kept().values(), *single]

    def current(self) -> "RunFolder":
        """Return the folder that holds the whole run.

        That is this one, unless the process was killed during ``replacing``.
        """
        return RunFolder(self._successor) if self._successor.is_dir() else self

    @contextmanager
    def replacing(self) -> Iterator["RunFolder"]:
        """The block writes a run into the folder that it gets, and that run then takes the place of any here.

        Several files cannot be replaced in one step, but a folder can be renamed in one. Until that rename the old run
        is untouched. After it the new run is whole in a subfolder, and stays so until all its files are copied out.
        The lock must be held.
        """
        try:
            yield RunFolder(self._scratch)
            with writing(self.path):
                self._scratch.rename(self._successor)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._finish_replacing()

    def _finish_replacing(self) -> None:
        """Move a new run into place. This needs the lock, and is safe to interrupt and repeat."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._successor.is_dir():
            sources = {self.path / file.relative_to(self._successor): file for file in self.current().named_files()}
            with writing(self.path):
                for stale in (file for file in self.named_files() if file not in sources):
                    stale.unlink()
                for target, source in sources.items():
                    with source.open("rb") as file:
                        write_atomically(target, partial(shutil.copyfileobj, file))
                self._successor.rename(self._scratch)
                shutil.rmtree(self._scratch)

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            self.samples.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise CurvganError(
                f"Another process is training in {self.path}. Stop it, or choose another {flag('out')}."
            ) from None
        except OSError as error:
            raise CurvganError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another {flag('out')}."
            ) from error
        with lock:
            self._finish_replacing()
            yield

    def write_settings(self, settings: Settings) -> None:
        text = json.dumps({"format_version": formats.FORMAT_VERSION, **as_stored(settings)}, indent=2) + "\n"
        write_atomically(self.config, lambda file: file.write(text.encode()))

    def write_state(self, path: Path, state: Mapping[str, object]) -> None:
        write_atomically(path, lambda file: torch.save({"format_version": formats.FORMAT_VERSION, **state}, file))

    def read_metrics(self, last_step: int) -> list[Metrics]:
        records = []
        for line in self._lines_of_metrics():
            # A killed process may have left half a line, and the user may have added a note.
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                if record["step"] <= last_step and {"losses", "gradient_norms"} <= record.keys():
                    records.append(record)
        return records

    def _lines_of_metrics(self) -> list[bytes]:
        return list(filter(bytes.strip, self.metrics.read_bytes().splitlines())) if self.metrics.exists() else []

    def cut(self, last_step: int) -> list[Metrics]:
        """Set aside what came after the checkpoint, since those steps will be taken again, and return the metrics that
        stay.
        """
        records = self.read_metrics(last_step)
        numbered = *self.kept().items(), *_numbered(self.samples, ".png").items()
        later = [path for step, path in numbered if step > last_step]
        if later or len(records) < len(self._lines_of_metrics()):
            aside = next(own for number in count(1) if not (own := self.superseded / str(number)).exists())
            with writing(aside):
                aside.mkdir(parents=True)
                if self.metrics.exists():
                    shutil.copy(self.metrics, aside)
                for path in later:
                    path.rename(aside / path.name)
        write_atomically(self.metrics, lambda file: file.writelines(f"{json.dumps(r)}\n".encode() for r in records))
        return records

    def add_metrics(self, record: Metrics) -> None:
        with writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def _numbered(folder: Path, suffix: str) -> dict[int, Path]:
    paths = (path for path in folder.glob(f"step_*{suffix}") if re.fullmatch(r"step_(\d{7}|[1-9]\d{7,})", path.stem))
    return dict(sorted((int(path.stem[5:]), path) for path in paths))
