"""Optimizers by their names on the command line, or from the user's file."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from curvgan import optim
from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._game.game import Game
from curvgan._runs.settings.fields import METHOD_FLAGS, Settings
from curvgan._runs.sources import imports, user_files
from curvgan._runs.sources.objects import Given, name_or_object
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.optim._bases import Base
from curvgan.optim._settings import FRACTION, NOT_NEGATIVE

# As an optimizer's name, each of these means alternating updates with that base optimizer.
BASES = ("adam", "rmsprop", "sgd")
_BETAS = 0.5, 0.999
_INNER_STEPS = "inner_steps"  # This is the flag for the `steps` of Unrolled, since --steps is the length of the run.
NAMES = (*BASES, *optim.METHODS)


class _Loaded(NamedTuple):
    kind: object
    digests: imports.Digests


_loaded: dict[tuple[Path, str], _Loaded] = {}


def roles(game: Game) -> tuple[str, str]:
    """The generator and the critic: the players named G and D, or else the first and the last."""
    return "G" if "G" in game.players else game.players[0], "D" if "D" in game.players else game.players[-1]


def kind_of(settings: Settings) -> type[optim.DirectionOptimizer]:
    name = name_or_object(settings, "optimizer")
    if isinstance(name, Given):
        return name.target
    if name in NAMES:
        return optim.METHODS["alternating" if name in BASES else name].kind
    path, attribute = user_files.locate(name, "optimizer", NAMES)
    known = _loaded.get((path, attribute))
    if known is None or imports.edited_files(path, known.digests):
        # Loading the file must not change the random state from which the model is built.
        with Snapshot(device=torch.device("cpu")):
            _loaded[path, attribute] = _Loaded(user_files.load(path, attribute), imports.digests_of(path))
            known = _loaded[path, attribute]
    kind = known.kind
    if not (isinstance(kind, type) and issubclass(kind, optim.DirectionOptimizer)):
        raise CurvganError(f"{name} is not an optimizer. Name a subclass of curvgan.optim.DirectionOptimizer.")
    return kind


def takes_a_base(kind: type[optim.DirectionOptimizer]) -> bool:
    return not issubclass(kind, optim.StepOptimizer)


def keyword_options(kind: type[optim.DirectionOptimizer]) -> list[inspect.Parameter]:
    """Return the optimizer's options that a flag can set."""
    declared = list(inspect.signature(kind).parameters.values())[1 + takes_a_base(kind) :]
    if issubclass(kind, optim.Unrolled):
        declared = [p.replace(name=_INNER_STEPS) if p.name == "steps" else p for p in declared]
    supplied = ("lr", "groups", *(("steps", "next_batch") if kind is optim.Alternating else ()))
    return [p for p in declared if p.name not in supplied and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def takes_turns(settings: Settings) -> bool:
    return settings.in_turns or kind_of(settings) is optim.Alternating


def default_base(name: str) -> str:
    return name if name in BASES else optim.METHODS[name].base if name in optim.METHODS else "adam"


def with_optimizer_defaults(settings: Settings) -> Settings:
    """Return the settings with the optimizer's defaults in place of ``None``."""
    name = settings.optimizer
    kind = kind_of(settings)
    defaults = {p.name: p.default for p in keyword_options(kind) if p.name in METHOD_FLAGS and p.default is not p.empty}
    defaults |= {"lr_g": settings.lr, "lr_d": settings.lr} | ({"critic_steps": 1} if takes_turns(settings) else {})
    if takes_a_base(kind):
        defaults |= {} if name in BASES else {"base": default_base(name)}
        defaults |= {"betas": _BETAS} if (settings.base or default_base(name)) == "adam" else {}
    return replace(settings, **{key: value for key, value in defaults.items() if getattr(settings, key) is None})


def make_optimizer(
    game: Game, settings: Settings, next_batch: Callable[[], object] | None = None
) -> optim.DirectionOptimizer:
    """Return the optimizer that ``curvgan train`` builds from these settings.

    Args:
        game: The game to optimize.
        settings: The method's name, its learning rates and its own options.
        next_batch: A function that returns a new batch. Methods that need several batches for a step call it.

    Examples:
        >>> from curvgan import studies
        >>> optimizer = studies.make_optimizer(game, studies.Settings(optimizer="consensus", gamma=0.5))
        >>> optimizer.gamma
        0.5
    """
    name = settings.optimizer
    kind = kind_of(settings)
    generator, critic = roles(game)
    given = {key: getattr(settings, key) for key in METHOD_FLAGS if getattr(settings, key) is not None}
    rates = dict.fromkeys(game.players, settings.lr)
    for player, rate in ((generator, settings.lr_g), (critic, settings.lr_d), *(settings.player_lr or {}).items()):
        rates[game.members.require(player)] = rates.get(player, 0.0) if rate is None else rate
    # This is the correction for lazy regularisation of Karras et al. (2020).
    laziness = every / (every + 1) if (every := settings.penalty_every) > 1 else 1
    rates[critic] *= laziness
    arguments: list[object] = [game]
    supplied: dict[str, object] = {} if takes_a_base(kind) else {"lr": rates}
    if takes_a_base(kind):
        base = name if name in BASES else given.pop("base", default_base(name))
        groups: Any = [{"params": game.parameters(p), "lr": NOT_NEGATIVE("lr", rate, ())} for p, rate in rates.items()]
        if base == "adam":
            betas: Any = tuple(FRACTION("beta", beta, ()) for beta in given.pop("betas", _BETAS))
            groups[game.players.index(critic)]["betas"] = tuple(beta**laziness for beta in betas)
            arguments.append(torch.optim.Adam(groups, betas=betas))
        else:
            arguments.append(torch.optim.RMSprop(groups, alpha=0.9) if base == "rmsprop" else torch.optim.SGD(groups))
    turns: dict[str, Any] = {}
    if takes_turns(settings):
        turns = {"steps": {critic: given.pop("critic_steps", 1)}, "next_batch": next_batch}
    elif "critic_steps" in given and all(p.name != "critic_steps" for p in keyword_options(kind)):
        raise CurvganError(
            f"{flag('critic_steps')} does not apply to this {flag('optimizer')} ({name}) without {flag('in_turns')}. "
            "Add that."
        )
    given |= settings.options or {}
    declared = keyword_options(kind)
    for key in given.keys() - {parameter.name for parameter in declared}:
        raise CurvganError(f"{flag(key)} does not apply to this {flag('optimizer')} ({name}). Leave it out.")
    for key in (p.name for p in declared if p.default is p.empty and p.name not in given):
        raise CurvganError(f"{name} needs a value for {key!r}. Add {flag(key)}, or give it a default.")
    if issubclass(kind, optim.Unrolled) and _INNER_STEPS in given and "steps" in inspect.signature(kind).parameters:
        given["steps"] = given.pop(_INNER_STEPS)
    build: Any = kind
    if kind is optim.Alternating:
        return build(*arguments, **turns, **given)
    if turns and issubclass(kind, optim.Lookahead):  # This wraps the turns, as in its paper.
        return build(game, optim.Alternating(game, cast(Base, arguments[1]), **turns), **given)
    method = build(*arguments, **supplied, **given)
    return optim.Alternating(game, method, **turns) if turns else method
