"""The flags that every command shares, and the game that they describe."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from curvgan._backends import resolve
from curvgan._builtin_games import GAMES, Built
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._measure.meters import environment
from curvgan.data._sample import SAMPLE_SIZE


class UsageError(CurvganError):
    """The command line itself is wrong."""


@dataclass(kw_only=True)
class GameOptions:
    model: str = "dcgan"
    """dcgan, dcgan-plain, small, cyclegan, or path/to/file.py:function for your own game."""
    batch_size: int = 16
    """Samples in the batch."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the weights and the data."""
    seed: int = 0
    """Seeds the weights and the noise."""
    json: Path | None = None
    """Also write the results to this file."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""

    def build(self) -> Built:
        require_positive("--batch-size", self.batch_size)
        require_writable("--json", self.json)
        if self.model in GAMES and self.batch_size > SAMPLE_SIZE:
            raise UsageError(f"The built-in games have {SAMPLE_SIZE} images. Use a --batch-size of at most that.")
        offered = {"batch_size": self.batch_size, "device": _device(self.device), "dtype": getattr(torch, self.dtype)}
        torch.manual_seed(self.seed)
        function = GAMES.get(self.model) or _load(self.model)
        declared = inspect.signature(function).parameters.values()
        for parameter in declared:
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.name not in offered and parameter.default is parameter.empty and not variadic:
                raise UsageError(
                    f"{self.model} requires {parameter.name!r}, but receives only {', '.join(offered)}. "
                    "Give that argument a default."
                )
        names = set(offered) if any(p.kind is p.VAR_KEYWORD for p in declared) else {p.name for p in declared}
        built = function(**{name: value for name, value in offered.items() if name in names})
        if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], Game)):
            raise UsageError(
                f"{self.model} returned a {type(built).__name__}. Return (game, batch), with a curvgan.Game."
            )
        game, batch = built
        self._batch_size_used = self.batch_size if "batch_size" in names else None
        return game, tuple(batch) if isinstance(batch, tuple | list) else () if batch is None else (batch,)

    def header(self, game: Game) -> dict[str, Any]:
        """What was run, read from the game itself, since a user's function may ignore the flags."""
        parameter = game.parameters()[0]
        return {
            "format_version": 1,
            "model": self.model,
            "batch_size": self._batch_size_used,
            "dtype": str(parameter.dtype).removeprefix("torch."),
            "seed": self.seed,
            "parameters": {player: sum(p.numel() for p in game.parameters(player)) for player in game.players},
            "environment": environment(parameter.device),
        }


def require_positive(flag: str, value: int) -> None:
    if value < 1:
        raise UsageError(f"{flag} must be at least 1, not {value}.")


def require_backends(names: Iterable[str]) -> None:
    try:
        for name in names:
            resolve(name)
    except CurvganError as error:
        raise UsageError(error) from None


def require_writable(flag: str, path: Path | None) -> None:
    """Fail before the work, and not after it."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {flag} {path}: {error.strerror}. Choose another place.") from error


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return torch.device(name if kind == "cuda" else kind)


def _load(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"Unknown model {spec!r}. Choose one of {', '.join(GAMES)}, or give path/to/file.py:function.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {file}. --model takes path/to/file.py:function.")
    loader = SourceFileLoader("curvgan_user_model", str(path))
    module_spec = importlib.util.spec_from_loader(loader.name, loader)
    assert module_spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        defined = [
            key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == loader.name
        ]
        raise UsageError(f"{file} has no function {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)
