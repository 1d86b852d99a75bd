"""Reads ``config.json``, checkpoints and snapshots, of this format and of earlier ones."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import torch

from curvgan._core.errors import CurvganError, is_out_of_memory
from curvgan._core.flags import flag
from curvgan._runs.settings.fields import FIELDS, PATHS, Settings, absolute, settings_checker
from curvgan._runs.store.checkpoint import Checkpoint
from curvgan._runs.store.migrations import migrated_checkpoint, migrated_config

FORMAT_VERSION = 4  # Format 4 adds the setting in_turns, whose default is what the earlier formats did.


class _ForeignError(CurvganError):
    """The file is intact, but curvgan did not write it."""


def load_tensors(path: Path) -> object:
    try:
        with path.open("rb") as file:
            # torch.load does not verify the archive's checksums.
            if zipfile.is_zipfile(file) and (part := zipfile.ZipFile(file).testzip()):
                raise zipfile.BadZipFile(f"the checksum of {part} is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise CurvganError(f"There is no checkpoint at {path}. Name a run's folder or its checkpoint.pt.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except Exception as error:  # A damaged pickle can raise any kind of error.
        if is_out_of_memory(error):
            raise MemoryError(f"{path} does not fit in memory.") from error
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise _ForeignError(
                f"{path} holds Python objects, which are not loaded, since they can run code. Save a state_dict()."
            ) from error
        cause = error if isinstance(error, zipfile.BadZipFile) else type(error).__name__
        raise CurvganError(f"{path} is damaged or is no checkpoint ({cause}). Restore a copy.") from error


def read_checkpoint(path: Path) -> Checkpoint:
    return as_checkpoint(load_tensors(path), path)


def read_whole(path: Path) -> Checkpoint:
    """Read a checkpoint from which a run can go on."""
    checkpoint = read_checkpoint(path)
    if not {"position", "optimizer", "average"} <= checkpoint.keys():
        raise CurvganError(
            f"{path} is a snapshot, which lacks the optimizer's state, so the run cannot resume from it. Restore the "
            f"checkpoint, or start another run from this file with {flag('init_from')}."
        )
    return checkpoint


def as_checkpoint(stored: Any, path: Path) -> Checkpoint:
    """Return a loaded checkpoint in today's format, with its settings as a ``Settings`` object."""
    for key in ("players", "settings", "step"):
        _require_known(stored, path, key)
    checkpoint = migrated_checkpoint(stored)
    return cast(Checkpoint, checkpoint | {"settings": _as_settings(checkpoint["settings"], path)})


def read_settings(path: Path, trained: Settings) -> Settings:
    """Read ``config.json``, which the user may have edited. ``trained`` holds the checkpoint's settings."""
    from pydantic import ValidationError

    values = _read_json(path)
    _require_known(values, path, "optimizer")
    version = values.pop("format_version")
    values = migrated_config(values, version, trained)
    _as_settings(values, path)
    try:
        settings = settings_checker().validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise CurvganError(f"{path} has {first['loc'][0]} = {first['input']!r}. {first['msg']}.") from error
    for key in PATHS:
        setattr(settings, key, absolute(key, getattr(settings, key), path.parent))
    return settings


def owner_of(path: Path) -> Mapping[str, object] | Literal[False] | None:
    """The contents if curvgan wrote them, ``False`` if not, and ``None`` for a file that is missing or damaged."""
    try:
        stored = _read_json(path) if path.suffix == ".json" else load_tensors(path)
    except _ForeignError:
        return False
    except CurvganError:
        return None
    keys = {"format_version", "optimizer", *(("checkpoint_every", "lr_g") if path.suffix == ".json" else ("players",))}
    return isinstance(stored, dict) and keys <= set(stored) and stored


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Name a run's own folder.") from error
    except ValueError as error:
        raise CurvganError(f"{path} is not valid JSON ({error}). Undo the edit.") from error


def _require_known(stored: Any, path: Path, key: str) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version is None or key not in stored:
        raise CurvganError(f"{path} was not written by curvgan train. Name a run's own folder.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise CurvganError(f"{path} has format version {version!r}, which needs a later curvgan. Upgrade it.")


def _as_settings(values: Mapping[str, Any], path: Path) -> Settings:
    if unknown := set(values) - FIELDS:
        raise CurvganError(
            f"{path} has unknown settings: {', '.join(sorted(unknown))}. Remove them, or upgrade curvgan."
        )
    return Settings(**values)
