"""Reads what a game's loss returned."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from torch import Tensor

from curvgan._compiler.capture.placeholders import class_of
from curvgan._core.errors import CurvganError
from curvgan._torch.private.trees import tree_leaves, tree_map_only

_DETACH = methodcaller("detach")


def read(
    output: object, players: Sequence[str], maximize: str | None, *, may_skip: bool = False
) -> tuple[list[Any], Any]:
    """Return the scalars to differentiate, and the detached ``aux``.

    A zero-sum game has one scalar, and any other has one for each player. With ``may_skip``, those may be ``None``.
    """
    output, aux = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    if isinstance(output, Mapping):
        if maximize is not None:
            raise CurvganError(
                "The loss returned a dict, which makes the game general-sum, but maximize= declares it zero-sum. "
                "Remove maximize=, or return one scalar."
            )
        if set(output) != set(players):
            raise CurvganError(
                f"The loss returned the keys {list(output)}, but the players are {list(players)}. "
                "Return one loss for each player, and anything else as (losses, aux)."
            )
        skipping = {player for player in players if may_skip and output[player] is None}
        return [None if p in skipping else scalar_of(output[p], f"The loss of {p!r}") for p in players], map_tensors(
            _DETACH, aux
        )
    scalar = scalar_of(output, "The loss")
    if maximize is None:
        raise CurvganError(
            "The loss returned one scalar, but the game does not say who maximises it. For a zero-sum game of two "
            f"players pass maximize={players[0]!r} or maximize={players[1]!r}; else return a dict {{player: loss}}."
        )
    return [scalar], map_tensors(_DETACH, aux)


def scalar_of(value: object, what: str) -> Tensor:
    if value is None:
        raise CurvganError(
            f"{what} is None. Return a scalar tensor. A player may skip its turn only under Alternating, and only "
            "where no second-order method needs its loss."
        )
    if not isinstance(value, Tensor):
        raise CurvganError(
            f"{what} is a {type(value).__name__}, not a scalar tensor. Return the tensor itself, without .item(); "
            "a loss for each player goes in a dict {player: loss}."
        )
    shape = value.shape
    if shape.numel() != 1:
        raise CurvganError(
            f"{what} has shape {tuple(value.shape)} and is not a scalar. Reduce it with .mean() or .sum()."
        )
    if not value.is_floating_point():
        raise CurvganError(f"{what} has dtype {value.dtype}. Return a real floating-point scalar.")
    value = value if class_of(value) is Tensor else value.as_subclass(Tensor)
    return value.reshape(()) if shape else value


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> object:
    """Apply a function to each tensor in nested containers and dataclasses, which are copied."""
    if value is None or not any(
        isinstance(leaf, Tensor) or dataclasses.is_dataclass(leaf) for leaf in tree_leaves(value)
    ):
        return value
    return tree_map_only(object, partial(_mapped_leaf, function), value)


def _mapped_leaf(function: Callable[[Tensor], Tensor], leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return function(leaf)
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        leaf = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(leaf, field.name, map_tensors(function, getattr(leaf, field.name)))
    return leaf
