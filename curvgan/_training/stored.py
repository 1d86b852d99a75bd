"""Reads ``config.json``, checkpoints and snapshots, of this format and of earlier ones."""

import dataclasses
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from curvgan._errors import CurvganError
from curvgan._training.settings import PATHS, Settings, absolute

FORMAT_VERSION = 2

# What a null meant in format 1. These tables never change, whatever becomes of the defaults.
_SOLVE_1 = {"rtol": 1e-3, "max_iter": 100, "restart": 20}
_OPTIMIZERS_1: dict[str, dict[str, Any]] = {
    **{name: {"critic_steps": 1, "options": {"freeze_others": True}} for name in ("adam", "rmsprop", "sgd")},
    "alternating": {"base": "adam", "critic_steps": 1, "options": {"freeze_others": True}},
    **{name: {"base": "adam"} for name in ("simultaneous", "extragradient", "lcgd")},
    "optimistic": {"base": "adam", "options": {"extrapolate": "gradients"}},
    "lola": {"base": "adam", "options": {"look_ahead": True}},
    "consensus": {"base": "rmsprop", "gamma": 10.0},
    "sga": {"base": "rmsprop", "lam": 1.0, "align": True},
    "cgd": {**_SOLVE_1, "options": {"alpha": None, "solver": None}},
    "acgd": {**_SOLVE_1, "beta": 0.99, "eps": 1e-5, "options": {"solver": None}},
    "follow-the-ridge": {**_SOLVE_1, "damping": 1e-2, "options": {"follower": None, "solver": None}},
}
_MODELS_1: dict[str, dict[str, Any]] = {
    "dcgan": {"image_size": 32, "width": 32},
    "dcgan-plain": {"image_size": 64, "channels": 3},
    "small": {"image_size": 32, "channels": 3},
    "cyclegan": {"image_size": 32, "width": 16},
    "mlp": {"width": 16},
}


class _ForeignError(CurvganError):
    """A file that is whole, and not ours."""


def load_tensors(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file) and (part := zipfile.ZipFile(file).testzip()):  # torch.load checks no sums
                raise zipfile.BadZipFile(f"the checksum of {part} is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise CurvganError(f"There is no checkpoint at {path}. Name a run's folder or its checkpoint.pt.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise _ForeignError(
                f"{path} holds Python objects, which are not loaded, since they can run code. Save a state_dict()."
            ) from error
        cause = error if isinstance(error, zipfile.BadZipFile) else type(error).__name__
        raise CurvganError(f"{path} is damaged or is no checkpoint ({cause}). Restore a copy.") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    return as_checkpoint(load_tensors(path), path)


def as_checkpoint(stored: Any, path: Path) -> dict[str, Any]:
    """In today's format, and with a ``Settings`` object."""
    _require_known(stored, path, "players")
    values = dict(stored["settings"])
    if stored["format_version"] == 1:
        values = _completed(values, _channels_in(stored["players"]))
    return {"data": None, "averaged_players": _averaged_in(stored)} | stored | {"settings": _as_settings(values, path)}


def read_settings(path: Path, trained: Settings) -> Settings:
    """``config.json``, which may have been edited. ``trained`` is from the checkpoint."""
    from pydantic import TypeAdapter, ValidationError

    values = _read_json(path)
    _require_known(values, path, "optimizer")
    if values.pop("format_version") == 1:
        values = _completed(values, trained.channels)
    _as_settings(values, path)
    try:
        settings = TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise CurvganError(f"{path} has {first['loc'][0]} = {first['input']!r}. {first['msg']}.") from error
    for key in PATHS:
        setattr(settings, key, absolute(key, getattr(settings, key), path.parent))
    return settings


def owner_of(path: Path) -> Mapping[str, Any] | Literal[False] | None:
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
    if version not in (1, FORMAT_VERSION):
        raise CurvganError(f"{path} has format version {version!r}, which needs a later curvgan. Upgrade it.")


def _as_settings(values: Mapping[str, Any], path: Path) -> Settings:
    if unknown := set(values) - {field.name for field in dataclasses.fields(Settings)}:
        raise CurvganError(
            f"{path} has unknown settings: {', '.join(sorted(unknown))}. Remove them, or upgrade curvgan."
        )
    return Settings(**values)


def _completed(values: Mapping[str, Any], channels: int | None) -> dict[str, Any]:
    """Settings of format 1, with each null as release 0.1 read it."""
    given = {key: value for key, value in values.items() if value is not None}
    name, lr = str(given.get("optimizer")), given.get("lr")
    model = str(given.get("model") or ("mlp" if given.get("data") in ("ring", "grid") else "dcgan"))
    defaults = {"model": model, "conventions": 1, "lr_g": lr, "lr_d": lr, **_OPTIMIZERS_1.get(name, {})}
    if given.get("base", defaults.get("base", name)) == "adam":
        defaults["betas"] = 0.5, 0.999
    if model in _MODELS_1:
        defaults |= {"backend": "fast", "channels": None if model == "mlp" else channels, **_MODELS_1[model]}
        solving = "rtol" in defaults
        defaults |= {} if model == "cyclegan" else {"loss": "minimax" if solving else "non-saturating"}
    return defaults | given


def _channels_in(players: Mapping[str, Any]) -> int | None:
    """A built-in critic's first kernel tells, so a run opens without its data."""
    critic = players.get("D")
    kernels = [value for value in critic.values() if getattr(value, "ndim", 0) == 4] if isinstance(critic, dict) else []
    return kernels[0].shape[1] if kernels else None


def _averaged_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 averaged parameters alone, by path. The buffers are then the present ones."""
    average, result = stored.get("average", {}), dict[str, Any]()
    for path, own in stored["players"].items():
        if not isinstance(own, Mapping):
            result |= {path: average[path]} if path in average else {}
        elif any(f"{path}.{key}" in average for key in own):
            result[path] = {key: average.get(f"{path}.{key}", value) for key, value in own.items()}
    return result
