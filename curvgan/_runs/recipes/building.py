"""From settings to a setup, built-in or the user's own."""

import inspect
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from curvgan._core.errors import CurvganError, UsageError
from curvgan._core.precision import dtype_on
from curvgan._core.ranks import Ranks
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.recipes.builtin import MODELS, BuiltinSetup, builtin_setup
from curvgan._runs.recipes.games import GAMES
from curvgan._runs.settings.fields import MODEL_FLAGS, Settings
from curvgan._runs.settings.usage import flag
from curvgan._runs.sources import user_files
from curvgan._runs.sources.objects import Live
from curvgan.data._listing import digest, list_files


def device_named(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UsageError("There is no device mps on this machine. Use --device cpu.")
    if kind == "cuda" and index and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UsageError(
            f"--device {name} would put every rank on one card. Use --device cuda, which gives each its own."
        )
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda" and number >= torch.cuda.device_count():
        raise UsageError(
            f"There is no device cuda:{number}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


def is_builtin(model: str | None) -> bool:
    return model is None or model in MODELS


def function_of(model: str, seed: int) -> Callable[..., object]:
    """Load the model's function.

    The generators are seeded first, since its file may draw data or weights when it is run.
    """
    seed_everything(seed)
    if isinstance(model, Live):
        return model.target if callable(model.target) else partial(_itself, model.target)
    return GAMES.get(model) or user_files.load(*user_files.locate(model, "model", [*MODELS, *GAMES]))


def copied_function(model: str, seed: int) -> Callable[..., object]:
    """Do what ``function_of`` does, but copy a model that was given as an object, with all that it refers to.

    One that cannot be pickled is returned as it is.
    """
    import cloudpickle  # type: ignore[import-untyped]

    function = function_of(model, seed)
    with suppress(Exception):  # Pickling raises all kinds of errors.
        return cloudpickle.loads(cloudpickle.dumps(function)) if isinstance(model, Live) else function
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
    function = function or function_of(model, settings.seed)
    offered = basics(settings.batch_size, device, settings.dtype)
    offered = {name: value for name, value in offered.items() if name not in settings.withheld_flags}
    return user_files.build(function, offered, given, model)


def digest_of(setup: Setup, settings: Settings) -> str | None:
    """Return a digest of the files that the setup trains on, as far as the settings name them."""
    if isinstance(setup, BuiltinSetup):
        files = digest([path for dataset in setup.datasets for path in dataset.files()])
        labels = f"-{zlib.crc32(setup.datasets[0].labels.numpy().tobytes()):08x}" if settings.labels else ""
        return files + labels + "".join(dataset.images.reading for dataset in setup.datasets if dataset.is_own)
    paths = [
        Path(name) for name in (settings.data, settings.data_b) if name and os.path.isabs(name) and os.path.exists(name)
    ]
    return _digest_of_all(paths) if paths else None


def _digest_of_all(paths: list[Path]) -> str:
    return digest([file for path in paths for file in (list_files(path) if path.is_dir() else [path])])


def digests_of_files(settings: Settings, flags: Collection[str] | None = None) -> dict[str, str]:
    """Return a digest of the files that each of the model's own flags names, or each of these ``flags``.

    Call this before the model is built, so that a file which it only writes does not count.
    """
    found = {}
    for name, value in (settings.model_options or {}).items():
        texts = [own for own in (value if isinstance(value, list | tuple) else [value]) if isinstance(own, str) and own]
        paths = [Path(text) for text in map(os.path.expanduser, texts) if _may_be_data(text)]
        if paths and name not in ("data", "data_b") and (flags is None or name in flags):
            with suppress(CurvganError, OSError):  # The model will report that itself, if it reads the folder.
                found[name] = _digest_of_all(paths)
    return found


def _may_be_data(text: str) -> bool:
    """Whether a flag names a file or a folder. A text such as "." or "/" holds the working folder, and all else too."""
    return os.path.isfile(text) or (os.path.isdir(text) and not Path.cwd().is_relative_to(Path(text).resolve()))


def changed_files(stored: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    return [f"the data in {flag(name)}" for name, own in stored.items() if present.get(name) != own]
