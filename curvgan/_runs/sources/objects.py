"""A model or an optimizer that was given as a Python object, as in a notebook, and whether it has changed."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from curvgan import losses
from curvgan._core.origins import is_users_module
from curvgan._game.game import Game
from curvgan._runs.model.setup import Setup
from curvgan._runs.settings.fields import Settings
from curvgan._runs.sources.imports import Digests
from curvgan._torch.undo.reachable import Reachable, Route

_MOST_ENTRIES = 1 << 20
_MOST_KEYS = 1000
# Python adds these to a class as it goes, or they tell only where the class was written.
_BOOKKEEPING = frozenset(
    {"__module__", "__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "__static_attributes__"}
    | {"__abstractmethods__", "_abc_impl", "__dict__", "__weakref__", "__dataclass_fields__", "__dataclass_params__"}
)


class Given:
    """An object that takes the place of a file, with a name such as ``<build>``. Only the name is stored with a run.

    Attributes:
        target: The object.
        digests: For each variable that the object could reach when it was given, a digest of its code or value.
    """

    def __init__(self, target: Any, name: str, digests: Digests | None = None) -> None:
        self.target = target
        self.name = name
        self._in_this_process = self._present_digests()
        self.digests = self._in_this_process if digests is None else digests

    def __str__(self) -> str:
        return self.name

    def steady_digests(self) -> Digests:
        """Return the digests of what has not changed during training.

        A change such as a growing log is not an edit by the user.
        """
        now = self._present_digests()
        return {name: own for name, own in self.digests.items() if now.get(name) == self._in_this_process.get(name)}

    def changes_since(self, stored: Mapping[str, str]) -> list[str]:
        changed = [name for name, digest in stored.items() if self.digests.get(name) != digest]
        return [name for name in changed if name in self.digests] or changed

    def holds(self, game: Game) -> bool:
        """Whether the game's players exist outside the model's function, so that every call gives the same ones."""
        reachable = self._reachable()
        found = {*map(id, reachable.values.values()), *(id(own) for _, own in reachable.objects)}
        return not found.isdisjoint(map(id, [*game.members.values(), *game.parameters()]))

    def _reachable(self) -> Reachable:
        return Reachable({self.name.strip("<>"): self.target}, contents=_contents)

    def _present_digests(self) -> Digests:
        reachable = self._reachable()
        hashes = defaultdict[str, Any](hashlib.sha256)
        for route, value in (*reachable.values.items(), *reachable.objects):
            if not any(step[1:] in _BOOKKEEPING for step in route.steps):
                hashes[_variable_of(route)].update(route.label.encode() + _bytes_of(value))
        return {name: own.hexdigest()[:16] for name, own in hashes.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return Given, (self.target, self.name, self.digests)


def name_or_object(settings: Settings, part: str) -> str | Given:
    """Return the model or the optimizer: the object if it was given as one, and else its name or its file."""
    name = getattr(settings, part) or ""
    given = settings.given_objects.get(part)
    return given if given is not None and given.name == name else name


def holds_its_players(settings: Settings, game: Game) -> bool:
    return isinstance(model := name_or_object(settings, "model"), Given) and model.holds(game)


def _contents(found: object) -> Mapping[str, object]:
    """Return the parts of a library's object that affect a run."""
    if isinstance(found, Game):
        return {**found.members, "loss": found.loss, "maximize": found.maximize}
    if isinstance(found, DataLoader):
        return {name: getattr(found, name) for name in ("dataset", "batch_size", "drop_last", "sampler", "collate_fn")}
    if isinstance(found, Setup | Dataset) or type(found).__module__ == losses.__name__:
        return vars(found)
    if isinstance(found, Mapping) and not isinstance(found, dict):  # This may be a library's configuration object.
        return {str(key): found[key] for key in islice(found, _MOST_KEYS)}
    if type(found).__module__ == "functools":  # This is a cached function, or a method with bound options.
        return {name: getattr(found, name) for name in ("__wrapped__", "keywords") if hasattr(found, name)}
    return {}


def _variable_of(route: Route) -> str:
    """Return the variable that a route starts from, such as ``DATA``, ``config['width']`` or ``Mine.direction``."""
    found = re.match(r"[^.\[]*(\.[^.\[]+|\['[^']*'\])?", route.label)
    return found[0] if found else route.label


def _bytes_of(value: object) -> bytes:
    """Return bytes that describe a value in the same way in every process.

    A container's contents are described separately.
    """
    if isinstance(value, Tensor):
        entries = value.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
        return repr((value.shape, value.dtype)).encode() + entries.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        spread = value.flat[:: value.size // _MOST_ENTRIES + 1]
        return repr(value.shape).encode() + (b"" if value.dtype.hasobject else spread.tobytes())
    return _text_of(value).encode(errors="backslashreplace")


def _text_of(value: object) -> str:
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, _text_of(value.co_consts)))
    if isinstance(value, FunctionType) and is_users_module(value.__module__ or ""):
        return _text_of(value.__code__)
    if isinstance(value, type) and is_users_module(value.__module__):
        return repr(sorted(vars(value).keys() - _BOOKKEEPING))
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return value.__qualname__
    if isinstance(value, tuple | frozenset):
        parts = list(map(_text_of, value))
        return repr(parts if isinstance(value, tuple) else sorted(parts))
    plain = int, float, complex, str, bytes, range, np.generic, PurePath, Enum, torch.dtype, torch.device
    if isinstance(value, plain):
        return repr(value)
    return type(value).__name__ + (str(len(value)) if isinstance(value, list | dict | set) else "")
