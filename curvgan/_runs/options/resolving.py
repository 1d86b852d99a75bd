"""From what was asked for, and from an earlier run, to the settings of this one."""

import importlib.util
import inspect
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, get_args

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._runs.options.asked import Asked
from curvgan._runs.recipes.building import function_of, is_builtin, own_defaults
from curvgan._runs.recipes.builtin import refuse_unused
from curvgan._runs.recipes.defaults import recipe_for
from curvgan._runs.recipes.optimizers import keyword_options, kind_of
from curvgan._runs.settings.fields import (
    ADJUSTABLE,
    FIELDS,
    FOUND,
    METHOD_FLAGS,
    MODEL_FLAGS,
    PATHS,
    DTypeName,
    Settings,
    absolute,
    as_stored,
)
from curvgan._runs.settings.usage import blamed_on_flags, require_backends, require_count
from curvgan._runs.sources import user_files
from curvgan._runs.sources.objects import name_or_object
from curvgan._runs.store.folder import RunFolder
from curvgan._runs.store.formats import read_settings, read_whole
from curvgan._runs.store.reading import read_start

# A run that starts from another takes these over, unless it names another model.
_INHERITED = (
    "model",
    "model_options",
    "data",
    "data_b",
    "image_size",
    "channels",
    "width",
    "labels",
    "batch_size",
    "dtype",
)
_OF_THE_DATA = "pixel_range", "alpha_channel", "labels_from"


class Resolved(NamedTuple):
    """A run's complete settings, and the model's function if it had to be loaded.

    Attributes:
        file_flags: For a run that is resumed, those of the model's flags that named files when it began.
    """

    settings: Settings
    function: Callable[..., object] | None
    file_flags: Collection[str] | None = None


def new_settings(asked: Asked) -> Resolved:
    settings = asked.over(Settings())
    parent = None
    with blamed_on_flags():
        if settings.init_from is not None:
            settings.init_from = str(path := Path(settings.init_from).expanduser().resolve())
            is_run, stored = read_start(path)
            parent = stored["settings"] if is_run else None
        return _resolved(settings, asked, parent, new=True)


def resumed_settings(asked: Asked, folder: RunFolder) -> Resolved:
    if not (folder.config.is_file() or folder.checkpoint.exists()):
        raise UsageError(
            f"There is no run in {folder.path} to resume. Check {flag('out')}, or leave out {flag('resume')}."
        )
    if not folder.checkpoint.exists():
        raise UsageError(
            f"The run in {folder.path} has no checkpoint.pt, so it cannot resume. Restore that file, start another "
            f"run with {flag('init_from')} one of its snapshots, or start again with {flag('overwrite')}."
        )
    state = read_whole(folder.checkpoint)
    with blamed_on_flags():
        stored = read_settings(folder.config, state["settings"]) if folder.config.exists() else state["settings"]
        # The user may edit the paths in config.json when files move, but no other setting that affects the run.
        require_same(stored, state["settings"], *PATHS, *FOUND)
        settings = asked.over(stored)
        if asked.settings.get("init_from"):
            settings.init_from = str(Path(asked.settings["init_from"]).expanduser().resolve())
        resolved = _resolved(settings, asked, None, new=False)
    require_same(resolved.settings, stored, *(("data", "data_b", "labels_from") if state["data"] else ()))
    return resolved._replace(file_flags=state["files"].keys())


def _resolved(settings: Settings, asked: Asked, parent: Settings | None, *, new: bool) -> Resolved:
    """Complete the settings with absolute paths, and with the model's and the method's own options."""
    typed = asked.names()
    for key in PATHS:
        setattr(settings, key, absolute(key, getattr(settings, key)))
    inherited: list[str] = []
    if parent is not None and ("model" not in typed or settings.model == parent.model):
        inherited = [*_INHERITED, *(() if "data" in typed else _OF_THE_DATA)]
        inherited = [name for name in inherited if name not in parent.withheld_flags]
        for name in (name for name in inherited if name not in typed):
            setattr(settings, name, getattr(parent, name))
        typed = typed | {name for name in inherited if getattr(parent, name) != getattr(Settings, name)}
    for name, value in (recipe_for(settings, typed.union(inherited)) if new else {}).items():
        setattr(settings, *((name, value) if name in FIELDS else ("options", (settings.options or {}) | {name: value})))
    declared = keyword_options(kind_of(settings))
    of_method = [parameter for parameter in declared if parameter.name not in FIELDS]
    function = None if is_builtin(settings.model) else function_of(name_or_object(settings, "model"), settings.seed)
    if function and new:
        function = _keep_own_defaults(function, settings, typed.union(inherited), asked)
    of_model = _model_parameters(function, settings, typed, new) if function else []
    shared = {p.name: getattr(settings, p.name) for p in (*declared, *of_model) if p.name in typed & FIELDS}
    extra = [*of_method, *(p for p in of_model if p.name not in FIELDS)]
    values = asked.values_of(extra, (settings.options or {}) | (settings.model_options or {})) | shared
    settings.options = {
        p.name: values[p.name] for p in declared if p.name in values and p.name not in METHOD_FLAGS
    } or None
    if of_model:
        settings.model_options = (settings.model_options or {}) | {
            p.name: values[p.name] for p in of_model if p.name in values
        }
        for name in {p.name for p in of_model}.intersection(METHOD_FLAGS).difference(p.name for p in declared):
            setattr(settings, name, None)  # This flag was meant for the model, and not for the optimizer.
    return Resolved(settings, function)


def _keep_own_defaults(
    function: Callable[..., object], settings: Settings, decided: set[str], asked: Asked
) -> Callable[..., object]:
    """Adopt the function's own defaults. Return the function, which is loaded again if its default changed the seed."""
    seed = settings.seed
    for name, default in own_defaults(function).items():
        if name == "dtype" and name not in decided and default not in get_args(DTypeName):
            settings.withheld_flags += (name,)
        elif name not in decided:
            setattr(settings, name, default)
    offered = dict.fromkeys(("batch_size", "device", "dtype"))
    for name in sorted(offered.keys() - user_files.accepted(function, offered)):
        if "model" in asked.objects and name in asked.settings:
            raise UsageError(
                f"{settings.model} does not take {name}, so that would change nothing. Leave {flag(name)} out, or give "
                "as the model a function with that parameter."
            )
    return function if seed == settings.seed else function_of(name_or_object(settings, "model"), settings.seed)


def _model_parameters(
    function: Callable[..., object], settings: Settings, typed: set[str], new: bool
) -> list[inspect.Parameter]:
    """The function's own options. Where it declares a flag of the built-in models, its default becomes the flag's."""
    declared = {parameter.name: parameter for parameter in user_files.options_of(function)}
    for name in MODEL_FLAGS if new else ():
        if name not in declared:
            refuse_unused(settings, str(settings.model), name)
        elif name not in typed and declared[name].default is not declared[name].empty:
            default = declared[name].default
            setattr(settings, name, absolute(name, str(default)) if name in PATHS and default is not None else default)
    return [parameter for name, parameter in declared.items() if name not in (*MODEL_FLAGS, "seed")]


def require_same(settings: Settings, stored: Settings, *free: str) -> None:
    now, then = (as_stored(s) | (s.options or {}) | (s.model_options or {}) for s in (settings, stored))
    for key, value in then.items():
        found: Any = now.get(key)
        same = list(found) == list(value) if {type(found), type(value)} <= {tuple, list} else found == value
        if not same and key not in (*ADJUSTABLE, *free, "options", "model_options"):
            raise UsageError(
                f"The run has {flag(key)} {value}, not {found}. Leave that as it was to resume, or start another run "
                f"from this one with {flag('init_from')}."
            )


def validate(settings: Settings, ranks: int, out: Path | None) -> Settings:
    counts = "batch_size", "steps", "image_size", "width", "critic_steps", "penalty_every"
    for key in (*counts, "checkpoint_every", "sample_every", "snapshot_every"):
        require_count(key, getattr(settings, key))
    require_backends([settings.backend or "auto"])
    if settings.batch_size % ranks:
        raise UsageError(
            f"{flag('batch_size')} {settings.batch_size} is the total for {ranks} ranks. Make it a multiple."
        )
    if settings.ema is not None and not 0 <= settings.ema < 1:
        raise UsageError(f"{flag('ema')} must be from 0 up to 1, such as 0.999, not {settings.ema}.")
    for name in (name for name in ("r1", "r2") if not 0 <= getattr(settings, name) < math.inf):
        raise UsageError(f"{flag(name)} must be a finite number, zero or more, not {getattr(settings, name)}.")
    if (
        isinstance(settings.pixel_range, tuple)
        and not 0 < abs(settings.pixel_range[1] - settings.pixel_range[0]) < math.inf
    ):
        raise UsageError(f"{flag('pixel_range')} takes two different numbers, those of black and of white.")
    if settings.amp and settings.dtype != "float32":
        raise UsageError(f"{flag('amp')} runs a float32 model in bfloat16. Leave out {flag('dtype')}.")
    if out is not None and str(out.resolve()) in (settings.data, settings.data_b):
        raise UsageError(
            f"{flag('out')} is the data's own folder, so samples would become training images. Choose another."
        )
    if settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError(f"{flag('tensorboard')} needs that package. Run: pip install tensorboard")
    return settings
