"""Brings the settings and checkpoints of earlier formats into today's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curvgan._runs.settings.fields import MIXTURES, MODEL_FLAGS, Settings
from curvgan.data._ranges import Guess, Range

# What a null meant in format 1. These tables never change, whatever becomes of the defaults.
_SOLVE_1 = {"rtol": 1e-3, "max_iter": 100, "restart": 20}
_OPTIMIZERS_1: dict[str, dict[str, object]] = {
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
_MODELS_1: dict[str, dict[str, object]] = {
    "dcgan": {"image_size": 32, "width": 32},
    "dcgan-plain": {"image_size": 64, "channels": 3},
    "small": {"image_size": 32, "channels": 3},
    "cyclegan": {"image_size": 32, "width": 16},
    "mlp": {"width": 16},
}


def migrated_settings(values: Mapping[str, object], version: int, channels: int | None) -> dict[str, object]:
    """Return settings in today's format.

    ``channels`` is the networks' number of image channels, which format 1 did not store.
    """
    values = _from_format_1(values, channels) if version == 1 else values
    return _from_format_2(values) if version <= 2 else dict(values)


def migrated_checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint or a snapshot in today's format.

    ``data`` and ``code`` are ``None`` if the old format did not record them.
    """
    settings = migrated_settings(stored["settings"], stored["format_version"], _channels_in(stored["players"]))
    absent: dict[str, object] = {"data": None, "code": None, "state": {}, "averaged_players": _averaged_in(stored)}
    absent |= {"files": {}, "stream": (), "witness": None, "lessons": []}
    return {**absent, **stored, "settings": settings}


def migrated_config(values: Mapping[str, object], version: int, trained: Settings) -> dict[str, object]:
    """Return the contents of ``config.json`` in today's format. ``trained`` holds the checkpoint's settings."""
    result = migrated_settings(values, version, trained.channels)
    # The process may have been killed after it migrated the checkpoint and before it migrated this file.
    if version < 3:
        result["model_options"] = result.get("model_options") or trained.model_options
        result |= {"pixel_range": trained.pixel_range} if result.get("pixel_range") in (None, "narrowest") else {}
    return result


def range_rule_of(settings: Settings) -> Range | Guess | None:
    """Return the range of the pixels. A run of format 1 has only a rule for it, until its data has been read."""
    return _narrowest if settings.pixel_range == "narrowest" else settings.pixel_range


def _narrowest(low: float, high: float, _: np.dtype) -> Range | None:
    """The range that a run of format 1 used and did not store."""
    return next(
        ((b, w) for b, w in ((0, 1), (-1, 1), (0, 255), (0, 65535)) if b - 0.01 <= low and high <= w + 0.01), None
    )


def _from_format_2(values: Mapping[str, Any]) -> dict[str, object]:
    """Make explicit settings of the behaviour that was implicit in formats 1 and 2."""
    result = dict(values)
    began_in_format_1 = result.pop("conventions", 2) == 1
    is_users_model = ":" in str(result.get("model"))
    has_own_data = any(result.get(key) not in (None, "sample", *MIXTURES) for key in ("data", "data_b"))
    if is_users_model and began_in_format_1:
        result["withheld_flags"] = (*MODEL_FLAGS, "seed")
    if has_own_data and not is_users_model:
        result["alpha_channel"] = True
        result["pixel_range"] = result.get("pixel_range") or ("narrowest" if began_in_format_1 else None)
    return result


def _from_format_1(values: Mapping[str, object], channels: int | None) -> dict[str, object]:
    """Replace each null with the value that format 1 meant by it."""
    given = {key: value for key, value in values.items() if value is not None}
    name = str(given.get("optimizer"))
    lr = given.get("lr")
    model = str(given.get("model") or ("mlp" if given.get("data") in ("ring", "grid") else "dcgan"))
    defaults = {"model": model, "conventions": 1, "lr_g": lr, "lr_d": lr, **_OPTIMIZERS_1.get(name, {})}
    if given.get("base", defaults.get("base", name)) == "adam":
        defaults["betas"] = 0.5, 0.999
    if model in _MODELS_1:
        defaults |= {"backend": "fast", "channels": None if model == "mlp" else channels, **_MODELS_1[model]}
        solving = "rtol" in defaults
        defaults |= {} if model == "cyclegan" else {"loss": "minimax" if solving else "non-saturating"}
    return defaults | given


def _channels_in(players: Mapping[str, object]) -> int | None:
    """Read the number of channels from a built-in critic's first kernel, so that a run opens without its data."""
    critic = players.get("D")
    kernels = [value for value in critic.values() if getattr(value, "ndim", 0) == 4] if isinstance(critic, dict) else []
    return kernels[0].shape[1] if kernels else None


def _averaged_in(stored: Mapping[str, Any]) -> dict[str, object]:
    """Return format 1's averages as state dicts.

    It averaged only parameters, so the buffers are taken from the raw weights.
    """
    average = stored.get("average", {})
    result: dict[str, object] = {}
    for path, own in stored["players"].items():
        if not isinstance(own, Mapping):
            result |= {path: average[path]} if path in average else {}
        elif any(f"{path}.{key}" in average for key in own):
            result[path] = {key: average.get(f"{path}.{key}", value) for key, value in own.items()}
    return result
