"""Loads the user's own game or optimizer from ``path/to/file.py:name``."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import count, repeat
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from curvgan._errors import UsageError
from curvgan._game.game import Game
from curvgan._training.setup import Setup

_numbers = count()


def locate(spec: str, what: str, built_in: Iterable[str]) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    form = f"path/to/file.py:{'Class' if what == 'optimizer' else 'function'}"
    if not file or not name.isidentifier():
        raise UsageError(f"Unknown {what} {spec!r}. Choose one of {', '.join(built_in)}, or give {form}.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {file}. --{what} takes {form}.")
    return path, name


def load(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file anew, as a script would be."""
    module = ModuleType(f"curvgan_user_file_{next(_numbers)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))  # so that it can import its neighbours
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not callable(getattr(module, name, None)):
        defined = [
            key for key, v in vars(module).items() if callable(v) and getattr(v, "__module__", 0) == module.__name__
        ]
        raise UsageError(f"{path} has no function or class {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)


def options_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """What a model's function declares, beyond what every one is offered."""
    declared = inspect.signature(function).parameters.values()
    named = (
        parameter for parameter in declared if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    )
    return [parameter for parameter in named if parameter.name not in ("batch_size", "device", "dtype")]


def accepted(function: Callable[..., Any], basics: Mapping[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    return {name: value for name, value in basics.items() if takes_all or name in declared}


def build(function: Callable[..., Any], basics: Mapping[str, Any], given: Mapping[str, Any], spec: str) -> Setup:
    """Call a model's function with those of these arguments that it declares."""
    arguments = accepted(function, basics)
    for parameter in options_of(function):
        if (value := given.get(parameter.name)) is not None:
            arguments[parameter.name] = Path(value) if takes_a_path(parameter) else value
        elif parameter.name in given:
            arguments[parameter.name] = None
        elif parameter.default is parameter.empty:
            raise UsageError(
                f"{spec} requires {parameter.name!r}. Add --{parameter.name.replace('_', '-')}, or give it a default."
            )
    return as_setup(function(**arguments), spec)


def takes_a_path(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, Path) or Path in (parameter.annotation, *get_args(parameter.annotation))


def as_setup(built: Any, spec: str) -> Setup:
    """A game with one batch sees that batch at every step."""
    if isinstance(built, Setup):
        return built
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], Game)):
        raise UsageError(f"{spec} returned a {type(built).__name__}. Return (game, batch), or a curvgan.Setup.")
    return Setup(built[0], repeat(built[1]).__next__)
