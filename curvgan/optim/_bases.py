"""The torch optimizers that follow a direction: the user's one, several of them, or plain subtraction."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan.optim._settings import NOT_NEGATIVE, Strength, per_player

Base = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer | Sequence[Optimizer]]
Groups = Iterable[Mapping[str, Any]]


def usable_base(game: Game, base: object) -> Optimizer:
    if isinstance(base, Mapping):
        return Several(game, _of_players(game, base))
    return Several(game, _listed(game, base)) if isinstance(base, list | tuple) else _single(game, base)


def _of_players(game: Game, bases: Mapping[str, object]) -> list[Optimizer]:
    if set(bases) != set(game.players):
        raise CurvganError(f"base names {list(bases)}, but the players are {list(game.players)}. Give each one.")
    parts = []
    for player in game.players:
        own = _listed(game, bases[player])
        owned = game.members.owned(player)
        if any(p not in owned and p.requires_grad for part in own for p in _parameters_of(part)):
            raise CurvganError(
                f"The base of {player!r} holds another's parameter. Build it over game.parameters({player!r})."
            )
        parts += own
    return parts


def _listed(game: Game, bases: object) -> list[Optimizer]:
    listed = bases if isinstance(bases, list | tuple) else [bases]
    if not listed:
        raise CurvganError("base is an empty list. Put one torch optimizer or more in it.")
    return [_single(game, base) for base in listed]


def _parameters_of(base: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in base.param_groups for parameter in group["params"]]


def _single(game: Game, base: object) -> Optimizer:
    if not isinstance(base, Optimizer) or hasattr(base, "game"):
        raise CurvganError(
            f"base is a {type(base).__name__}. Pass one torch optimizer, such as Adam(game.parameters()), a list of "
            "them, or a dict with one for each player."
        )
    closure = inspect.signature(type(base).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise CurvganError(
            f"{type(base).__name__} needs a closure, which a game cannot give. Use SGD, RMSprop or Adam."
        )
    if any(group.get("maximize") for group in base.param_groups):
        raise CurvganError("The base optimizer has maximize=True. Remove that: the game gives each player its sign.")
    owned = game.members.paths()
    if any(p not in owned and p.requires_grad for p in _parameters_of(base)):
        raise CurvganError("The base optimizer holds a parameter that no player owns. Build it over game.parameters().")
    return base


def step_of(base: Optimizer) -> None:
    try:
        base.step()
    except RuntimeError as error:
        if not re.search("grad_fn|create_graph", str(error)):
            raise
        raise CurvganError(
            f"{name_of(base)} differentiates its gradients, and a game's direction has no graph. Use a first-order "
            "base, or write the method as a DirectionOptimizer, which gets Hessian products from point.block()."
        ) from error


def name_of(base: Optimizer) -> str:
    return " and ".join(map(name_of, base.parts)) if isinstance(base, Several) else type(base).__name__


class Several(Optimizer):
    """Several torch optimizers, each with parameters of its own, acting as one.

    It shares their groups and state, so a scheduler may be attached to any of them.
    """

    def __init__(self, game: Game, parts: Sequence[Optimizer]) -> None:
        holders: dict[torch.Tensor, Optimizer] = {}
        for part in parts:
            for parameter in dict.fromkeys(_parameters_of(part)):
                if parameter in holders:
                    path = game.members.paths().get(parameter, "A frozen parameter")
                    raise CurvganError(
                        f"{path} is held by two bases, {name_of(holders[parameter])} and {name_of(part)}, so it would "
                        "move twice. Give each parameter to one of them."
                    )
                holders[parameter] = part
        self.parts = list(parts)
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.gather()
        for part in self.parts:
            part.register_load_state_dict_post_hook(self.gather)

    def gather(self, *_: object) -> None:
        own = {p: part.state[p] for part in self.parts for p in _parameters_of(part) if p in part.state}
        self.param_groups[:] = [group for part in self.parts for group in part.param_groups]
        self.state.clear()
        self.state.update(own)
        for part in self.parts:
            part.state = self.state

    def follow_groups(self) -> None:
        """Take in the groups that were added to a part, and refuse those that no part would move."""
        own = {id(group) for part in self.parts for group in part.param_groups}
        if not own.issuperset(map(id, self.param_groups)):
            self.gather()
            raise CurvganError(
                "A group was added to an optimizer with several bases, so it is not clear which should move it. It has "
                "been removed. Call add_param_group on one of the bases."
            )
        if len(own) != len(self.param_groups):
            self.gather()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        groups = iter(self.param_groups)
        for part in self.parts:
            part.__setstate__({"state": self.state, "param_groups": [next(groups) for _ in part.param_groups]})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            if any(p.grad is not None for p in _parameters_of(part)):
                part.step()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"parts": self.parts}


class Subtract(Optimizer):
    """The base of methods whose direction is the step itself.

    It holds their learning rates, but does not apply them.
    """

    def __init__(self, game: Game, lr: Strength, special: Groups) -> None:
        """One group for each player, frozen parameters included, followed by the special ones."""
        lr = per_player(NOT_NEGATIVE)("lr", lr, game.players)
        unclaimed = set(game.members.paths())
        extra = []
        groups = []
        for group in special:
            if not isinstance(group, Mapping) or set(group) != {"params", "lr"}:
                raise CurvganError("Each of groups= is a dict with the keys 'params' and 'lr', and no others.")
            parameters = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
            if not parameters or not unclaimed.issuperset(parameters):
                raise CurvganError(
                    "A group is empty, repeats a parameter or holds a foreign one. List each of the game's once."
                )
            unclaimed.difference_update(parameters)
            extra.append({"params": parameters, "lr": NOT_NEGATIVE("lr", group["lr"], ())})
        for player in game.players:
            if parameters := [parameter for parameter in game.members.owned(player) if parameter in unclaimed]:
                unclaimed.difference_update(parameters)
                rate = lr[player] if isinstance(lr, Mapping) else lr
                groups.append({"params": parameters, "lr": rate, "player": player})
        super().__init__(groups + extra, {} if isinstance(lr, Mapping) else {"lr": lr})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.sub_(parameter.grad)
