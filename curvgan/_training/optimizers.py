"""Optimizers by their names on the command line."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from curvgan import optim
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._training.settings import Settings
from curvgan.optim._base import GameOptimizer
from curvgan.optim._settings import checked

SOLVING: dict[str, Any] = {"cgd": optim.CGD, "acgd": optim.ACGD, "follow-the-ridge": optim.FollowTheRidge}
_BASES = ("adam", "rmsprop", "sgd")
_WRAPPING: dict[str, Any] = {
    **dict.fromkeys(["alternating", *_BASES], optim.Alternating),
    "simultaneous": optim.Simultaneous,
    "extragradient": optim.Extragradient,
    "optimistic": optim.Optimistic,
    "consensus": optim.Consensus,
    "sga": optim.SGA,
    "lcgd": optim.LCGD,
    "lola": optim.LOLA,
}
_OWN_SETTINGS = (
    "base betas critic_steps max_grad_norm gamma lam align eta beta eps damping rtol max_iter restart".split()  # noqa: SIM905
)


def roles(game: Game) -> tuple[str, str]:
    """The generator and the critic: the players named G and D, or else the first and the last."""
    return "G" if "G" in game.players else game.players[0], "D" if "D" in game.players else game.players[-1]


def make_optimizer(game: Game, settings: Settings, next_batch: Callable[[], Any] | None = None) -> GameOptimizer:
    name, (generator, critic) = settings.optimizer, roles(game)
    given = {key: getattr(settings, key) for key in _OWN_SETTINGS if getattr(settings, key) is not None}
    rates = dict.fromkeys(game.players, settings.lr)
    for player, rate in ((generator, settings.lr_g), (critic, settings.lr_d), *(settings.player_lr or {}).items()):
        rates[game.members.require(player)] = rates.get(player, 0.0) if rate is None else rate
    kind = SOLVING.get(name) or _WRAPPING[name]
    arguments: dict[str, Any] = {"lr": rates}
    if name in _WRAPPING:
        base = name if name in _BASES else given.pop("base", "rmsprop" if name in ("consensus", "sga") else "adam")
        groups = [{"params": game.parameters(player), "lr": checked("lr", rate)} for player, rate in rates.items()]
        if base == "adam":
            betas: Any = tuple(checked("beta", beta) for beta in given.pop("betas", (0.5, 0.999)))
            arguments = {"base": torch.optim.Adam(groups, betas=betas)}
        else:
            arguments = {
                "base": torch.optim.RMSprop(groups, alpha=0.9) if base == "rmsprop" else torch.optim.SGD(groups)
            }
    if kind is optim.Alternating:
        arguments |= {"steps": {critic: given.pop("critic_steps", 1)}, "next_batch": next_batch}
    for key in given:
        if key == "base" or key not in inspect.signature(kind).parameters:
            raise CurvganError(f"--{key.replace('_', '-')} does not apply to this --optimizer ({name}). Leave it out.")
    return kind(game, **arguments, **given)
