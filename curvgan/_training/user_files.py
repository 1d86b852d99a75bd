"""Loads the user's own game or optimizer from ``path/to/file.py:name``."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import repeat
from pathlib import Path
from types import ModuleType
from typing import Any

from curvgan._errors import UsageError
from curvgan._game.game import Game
from curvgan._training.setup import Setup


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
    module = _executed(path, path.read_bytes())
    if not callable(getattr(module, name, None)):
        defined = [
            key for key, v in vars(module).items() if callable(v) and getattr(v, "__module__", 0) == module.__name__
        ]
        raise UsageError(f"{path} has no function or class {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)


@cache
def _executed(path: Path, source: bytes) -> ModuleType:
    """Once, though a file may hold both a model and an optimizer."""
    module = ModuleType(f"curvgan_user_file_{_executed.cache_info().currsize}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    exec(compile(source, path, "exec"), vars(module))
    return module


def accepted(function: Callable[..., Any], offered: Mapping[str, Any], spec: str) -> dict[str, Any]:
    """Those of the offered arguments that the function declares."""
    declared = inspect.signature(function).parameters.values()
    for parameter in declared:
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.name not in offered and parameter.default is parameter.empty and not variadic:
            raise UsageError(
                f"{spec} requires {parameter.name!r}, but receives only {', '.join(offered)}. Give it a default."
            )
    names = set(offered) if any(p.kind is p.VAR_KEYWORD for p in declared) else {p.name for p in declared}
    return {name: value for name, value in offered.items() if name in names}


def as_setup(built: Any, spec: str) -> Setup:
    """A game with one batch sees that batch at every step."""
    if isinstance(built, Setup):
        return built
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], Game)):
        raise UsageError(f"{spec} returned a {type(built).__name__}. Return (game, batch), or a curvgan.Setup.")
    return Setup(built[0], repeat(built[1]).__next__)
