"""Loads the user's own game or optimizer from ``path/to/file.py:name``."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import count, repeat
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._game.game import Game
from curvgan._runs.model.setup import Setup
from curvgan._runs.settings.fields import names_an_object
from curvgan._runs.sources import imports
from curvgan._runs.sources.objects import Given

_numbers = count()


def locate(spec: str, what: str, built_in: Iterable[str]) -> tuple[Path, str]:
    if names_an_object(spec):
        raise UsageError(
            f"The run's {what} {spec} was given as a Python object, which no file of the run holds. Give it again: "
            f"as {what}= in Python, or as path/to/file.py:name to a command."
        )
    file, _, name = spec.rpartition(":")
    form = f"path/to/file.py:{'Class' if what == 'optimizer' else 'function'}"
    if not file or not name.isidentifier():
        raise UsageError(f"Unknown {what} {spec!r}. Choose one of {', '.join(built_in)}, or give {form}.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {file}. {flag(what)} takes {form}.")
    return path, name


def load(path: Path, name: str) -> Callable[..., object]:
    """Runs the file anew, as a script would be."""
    imports.forget_stale_modules(path)
    module = ModuleType(f"curvgan_user_file_{next(_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path[:] = dict.fromkeys([str(path.parent), *sys.path])  # This lets the file import its neighbours.
    try:
        with imports.importing_for(path):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.modules[module.__name__] = _held_weakly(module)
    if not callable(getattr(module, name, None)):
        defined = [
            key for key, v in vars(module).items() if callable(v) and getattr(v, "__module__", 0) == module.__name__
        ]
        raise UsageError(f"{path} has no function or class {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)


def _held_weakly(module: ModuleType) -> ModuleType:
    """Return a stand-in for ``sys.modules``, through which pickle finds the file's classes while any is in use.

    The module itself would keep the file's data alive for ever, and a comparison runs the file for every trial.
    """
    vars(module)["__module_itself__"] = module  # Its functions refer only to its dict.
    stand_in = ModuleType(module.__name__)
    stand_in.__file__ = module.__file__
    alive = weakref.ref(module)
    vars(stand_in)["__getattr__"] = lambda name: getattr(alive(), name)
    return stand_in


def options_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters that a model's function declares besides ``batch_size``, ``device`` and ``dtype``."""
    declared = inspect.signature(function).parameters.values()
    named = (
        parameter for parameter in declared if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    )
    return [parameter for parameter in named if parameter.name not in ("batch_size", "device", "dtype")]


def accepted(function: Callable[..., object], basics: Mapping[str, object]) -> dict[str, object]:
    declared = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    return {name: value for name, value in basics.items() if takes_all or name in declared}


def build(function: Callable[..., object], basics: Mapping[str, object], given: Mapping[str, Any], spec: str) -> Setup:
    """Call a model's function with those of these arguments that it declares."""
    arguments = accepted(function, basics)
    for parameter in options_of(function):
        if (value := given.get(parameter.name)) is not None:
            arguments[parameter.name] = Path(value) if takes_a_path(parameter) else value
        elif parameter.name in given:
            arguments[parameter.name] = None
        elif parameter.default is parameter.empty:
            raise UsageError(f"{spec} requires {parameter.name!r}. Add {flag(parameter.name)}, or give it a default.")
    file = file_of(spec)
    with nullcontext() if file is None else imports.importing_for(file):
        return as_setup(function(**arguments), spec)


def file_of(spec: str | None) -> Path | None:
    """Return the file that a model or an optimizer comes from, or ``None`` for a built-in one or an object."""
    if not spec or ":" not in spec or names_an_object(spec):
        return None
    return Path(spec.rpartition(":")[0]).expanduser().resolve()


def is_users(source: str | Given) -> bool:
    """Whether a model or an optimizer is the user's own."""
    return isinstance(source, Given) or file_of(source) is not None


def takes_a_path(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, Path) or Path in (parameter.annotation, *get_args(parameter.annotation))


def as_setup(built: object, spec: str) -> Setup:
    """Return a model function's result as a ``Setup``.

    A game that comes with one batch is trained on that batch at every step.
    """
    if isinstance(built, Setup):
        return built
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], Game)):
        raise UsageError(f"{spec} returned a {type(built).__name__}. Return (game, batch), or a curvgan.Setup.")
    return Setup(built[0], repeat(built[1]).__next__)
