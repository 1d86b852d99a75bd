"""Loads the user's own game from ``path/to/file.py:function``."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import SourceFileLoader
from itertools import repeat
from pathlib import Path
from typing import Any

from curvgan._cli.usage import UsageError
from curvgan._game.game import Game
from curvgan._training.setup import Setup


def locate(spec: str, built_in: Iterable[str]) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(
            f"Unknown model {spec!r}. Choose one of {', '.join(built_in)}, or give path/to/file.py:function."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {file}. --model takes path/to/file.py:function.")
    return path, name


def load(path: Path, name: str) -> Callable[..., Any]:
    loader = SourceFileLoader("curvgan_user_model", str(path))
    module_spec = importlib.util.spec_from_loader(loader.name, loader)
    assert module_spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        defined = [key for key, v in vars(module).items() if inspect.isfunction(v) and v.__module__ == loader.name]
        raise UsageError(f"{path} has no function {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)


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
