"""Checks of an optimizer's settings. Each returns the value as a plain Python one, which a checkpoint can hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._game.players import require_player

# Takes the setting's name, its value and the players.
Check = Callable[[str, Any, Sequence[str]], Any]
# One number for all players, or one for each.
Strength = float | Mapping[str, float]


def _check(wanted: str, holds: Callable[[Any], bool], plain: Callable[[Any], Any] = float) -> Check:
    def check(name: str, value: Any, _: Sequence[str] = ()) -> object:
        if not holds(value):
            raise CurvganError(f"{name} must be {wanted}, not {value!r}.")
        return plain(value)

    return check


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


NUMBER = _check("a finite number", _is_number)
NOT_NEGATIVE = _check("a finite number, zero or more", lambda v: _is_number(v) and v >= 0)
POSITIVE = _check("a finite number above zero", lambda v: _is_number(v) and v > 0)
FRACTION = _check("a number from 0 up to, but not including, 1", lambda v: _is_number(v) and 0 <= v < 1)
SHARE = _check("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1)
COUNT = _check("an integer, 1 or more", lambda v: _is_number(v) and v >= 1 and isinstance(v, Integral), int)
WHOLE = _check("an integer, 0 or more", lambda v: _is_number(v) and v >= 0 and isinstance(v, Integral), int)
SWITCH = _check("True or False", lambda v: isinstance(v, bool), bool)


def PLAYER(_: str, value: Any, players: Sequence[str]) -> str:
    return require_player(players, value)


def one_of(*choices: str) -> Check:
    return _check(" or ".join(map(repr, choices)), lambda v: v in choices, str)


def optional(check: Check) -> Check:
    return lambda name, value, players: None if value is None else check(name, value, players)


def per_player(check: Check) -> Check:
    def each(name: str, value: Any, players: Sequence[str]) -> object:
        if not isinstance(value, Mapping):
            return check(name, value, players)
        if set(value) != set(players):
            what = "rate" if name == "lr" else "value"
            raise CurvganError(
                f"{name} names {list(value)}, but the players are {list(players)}. Give each one a {what}."
            )
        return {player: check(name, value[player], players) for player in players}

    return each


def storable(name: str, value: Any, _: Sequence[str] = ()) -> object:
    """Return the value in a form that ``torch.load(weights_only=True)`` reads back, or raise if there is none."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping):
        return {storable(name, key): storable(name, entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(storable(name, entry) for entry in value)
    if value is not None and type(value) not in (bool, int, float, str) and not isinstance(value, Tensor):
        raise CurvganError(
            f"{name} holds a {type(value).__name__}, which a checkpoint cannot store. Use numbers, strings, tensors, "
            "and lists or dicts of them; anything else can be a plain attribute, which is not stored."
        )
    return value
