"""From settings to a setup, built-in or the user's own."""

import inspect
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._core.precision import dtype_on
from curvgan._core.ranks import Ranks
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.recipes.builtin import MODELS, BuiltinSetup, builtin_setup
from curvgan._runs.recipes.games import GAMES
from curvgan._runs.settings.fields import MODEL_FLAGS, Settings
from curvgan._runs.sources import user_files
from curvgan._runs.sources.fingerprints import digest_of_data, digests_of_files
from curvgan._runs.sources.objects import Given, name_or_object


def device_named(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UsageError(f"There is no device mps on this machine. Use {flag('device')} cpu.")
    if kind == "cuda" and index and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UsageError(
            f"{flag('device')} {name} would put every rank on one card. Use {flag('device')} cuda, which gives each "
            "its own."
        )
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda" and number >= torch.cuda.device_count():
        raise UsageError(
            f"There is no device cuda:{number}: PyTorch sees {torch.cuda.device_count()} GPUs. Use {flag('device')} "
            "cpu."
        )
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


def is_builtin(model: str | None) -> bool:
    return model is None or model in MODELS


def function_of(model: str | Given, seed: int) -> Callable[..., object]:
    """Load the model's function.

    The generators are seeded first, since its file may draw data or weights when it is run.
    """
    seed_everything(seed)
    if isinstance(model, Given):
        return model.target if callable(model.target) else partial(_itself, model.target)
    return GAMES.get(model) or user_files.load(*user_files.locate(model, "model", [*MODELS, *GAMES]))


def copied_function(settings: Settings) -> Callable[..., object]:
    """Do what ``function_of`` does, but copy a model that was given as an object, with all that it refers to.

    One that cannot be pickled is returned as it is.
    """
    import cloudpickle

    model = name_or_object(settings, "model")
    function = function_of(model, settings.seed)
    with suppress(Exception):  # Pickling raises all kinds of errors.
        return cloudpickle.loads(cloudpickle.dumps(function)) if isinstance(model, Given) else function
    return function


def _itself(setup: object, /) -> object:
    return setup


def own_defaults(function: Callable[..., object]) -> dict[str, object]:
    """Return the function's defaults for the batch size, seed, device and dtype. A default of ``None`` is ignored."""
    found: dict[str, object] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("batch_size", "seed") and type(parameter.default) is int:
            found[name] = parameter.default
        elif name in ("device", "dtype") and isinstance(parameter.default, str | torch.device | torch.dtype):
            found[name] = str(parameter.default).removeprefix("torch.")
    return found


def basics(batch_size: int, device: torch.device, dtype: str) -> dict[str, object]:
    """Return the arguments that every model function is given if it declares them."""
    return {"batch_size": batch_size, "device": device, "dtype": dtype_on(device, dtype)}


def setup_for(settings: Settings, ranks: Ranks, function: Callable[..., object] | None = None) -> Setup:
    """Build the model.

    Pass the model's ``function`` if ``function_of`` has just loaded it, so that it is not loaded again.
    """
    device = device_named(settings.device)
    if is_builtin(settings.model):
        seed_everything(settings.seed)
        return builtin_setup(settings, device, ranks)
    model = settings.model or ""
    flags = {name: getattr(settings, name) for name in (*MODEL_FLAGS, "seed") if name not in settings.withheld_flags}
    given = {name: value for name, value in flags.items() if value is not None} | (settings.model_options or {})
    function = function or function_of(name_or_object(settings, "model"), settings.seed)
    offered = basics(settings.batch_size, device, settings.dtype)
    offered = {name: value for name, value in offered.items() if name not in settings.withheld_flags}
    return user_files.build(function, offered, given, model)


class Built(NamedTuple):
    """A model, with the settings that a run stores and with the digests of its data and of its flags' files."""

    setup: Setup
    settings: Settings
    data: str | None
    files: dict[str, str]


def built_for_a_run(
    settings: Settings, ranks: Ranks, function: Callable[..., object] | None, file_flags: Collection[str] | None = None
) -> Built:
    """Do what ``setup_for`` does, and read the data."""
    files = digests_of_files(settings, file_flags)
    setup = setup_for(settings, ranks, function)
    if isinstance(setup, BuiltinSetup):
        return Built(setup, setup.with_what_was_read(), setup.digest_of_data(), files)
    return Built(setup, settings, digest_of_data(settings), files)
