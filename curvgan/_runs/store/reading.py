"""Finds a stored state in a run's folder, or in a file that a run may start from."""

import dataclasses
from pathlib import Path
from typing import Any

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._runs.settings.fields import PATHS
from curvgan._runs.store import formats
from curvgan._runs.store.checkpoint import Checkpoint
from curvgan._runs.store.folder import RunFolder


def read_start(path: Path) -> tuple[bool, Any]:
    """Return whether the path is a run or a plain ``state_dict`` file, and its contents."""
    found = None if path.is_dir() else formats.load_tensors(path)
    is_run = found is None or (isinstance(found, dict) and {"format_version", "players"} <= set(found))
    return is_run, read_run(path)[0] if is_run else found


def folder_of(path: Path) -> RunFolder:
    """Return the folder of a run, given that folder, its checkpoint or one of its snapshots."""
    return RunFolder(path if path.is_dir() else path.parents[path.parent.name == "snapshots"])


def read_run(path: Path, step: int | None = None) -> tuple[Checkpoint, list[int]]:
    """One stored state, with the paths that ``config.json`` has now, and the steps that are kept."""
    path = path.expanduser()
    folder = folder_of(path)
    is_latest = path in (folder.path, folder.checkpoint)
    folder = folder.current()
    state = formats.read_checkpoint(folder.checkpoint if is_latest else path)
    kept = folder.kept()
    steps = sorted({*kept, state["step"]})
    if step not in (None, state["step"]):
        if step not in kept:
            shown = steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-5:]]
            raise CurvganError(
                f"The run in {folder.path} has kept the steps {', '.join(map(str, shown))}, and not {step}. "
                f"{flag('snapshot_every')} keeps more."
            )
        state = formats.read_checkpoint(kept[step])
    if formats.owner_of(folder.config) is not False and folder.config.exists():
        edited = formats.read_settings(folder.config, state["settings"])
        trained = state["settings"]
        if all(getattr(edited, key) == getattr(trained, key) for key in ("seed", "lr", "width", "batch_size")):
            state["settings"] = dataclasses.replace(trained, **{key: getattr(edited, key) for key in PATHS})
    return state, steps
