"""The defaults of ``curvgan train`` for each method on a built-in model. A run stores what it used of them."""

import warnings
from typing import Any

from curvgan import optim
from curvgan._runs.recipes.optimizers import kind_of, takes_a_base
from curvgan._runs.settings.fields import MIXTURES, Settings

Recipe = dict[str, Any]

DEFAULT_MODEL = "dcgan-lean"
WIDTH = 16
_IMAGES: Recipe = {"width": WIDTH, "batch_size": 32, "ema": 0.99, "steps": 2000}
# A short memory of squared gradients matters most: it makes the first few hundred steps several times as useful.
_ADAM: Recipe = {"lr": 2e-3, "betas": (0.0, 0.9)}
_RMSPROP: Recipe = {"lr": 2e-3, "base": "rmsprop"}
_SLOW: Recipe = {"steps": 1200}
_LOOSE: Recipe = {"rtol": 0.1, "max_iter": 1}
ON_IMAGES: dict[str, Recipe] = {
    "adam": _ADAM | {"lr": 7e-4},
    "rmsprop": {"lr": 2e-3},
    "sgd": {"lr": 0.1},
    "simultaneous": _RMSPROP,
    "alternating": _ADAM | {"lr": 7e-4},
    "extragradient": _ADAM | {"betas": (0.5, 0.9)},
    "optimistic": _ADAM,
    "lookahead": _ADAM | {"lr": 3e-3},
    "ode-gan": _SLOW | {"lr": 0.05, "lam": 0.001, "scheme": "heun"},
    "consensus": _ADAM | {"base": "adam", "lr": 1e-3, "gamma": 0.1},
    "sga": _ADAM | {"base": "adam", "lr": 1e-3, "lam": 0.1, "align": False},
    "lcgd": _RMSPROP | _SLOW | {"eta": 0.03},
    "lola": _RMSPROP | _SLOW | {"eta": 0.005},
    "sos": _RMSPROP | _SLOW | {"eta": 0.005},
    "stackelberg": _RMSPROP | _SLOW | _LOOSE | {"damping": 100.0},
    "unrolled": _ADAM | {"lr": 1e-3, "inner_steps": 1, "inner_lr": 0.001},
    "lead": _SLOW | {"lr": 0.05, "alpha": 0.02, "loss": "non-saturating"},
    "cgd": _LOOSE | {"lr": 0.1},
    "acgd": _LOOSE | {"lr": 1e-3, "beta": 0.99, "eps": 1e-8},
    "follow-the-ridge": _LOOSE | {"lr": 0.05, "damping": 10.0},
    "gdn": _SLOW | _LOOSE | {"lr": 0.1, "damping": 10.0},
    "complete-newton": _LOOSE | {"lr": 3.0, "damping": 20.0, "steps": 1000},
}
_IN_TURNS_ON_IMAGES: dict[str, Recipe] = {"sga": {"lam": 0.5}}
# These methods' learning rates do not depend on the width. The others move every weight by about the rate, which must
# therefore fall in wider layers.
_UNSCALED = "sgd", "ode-gan", "cgd", "lead", "follow-the-ridge", "gdn", "complete-newton"

# The usual training of each model, which the alternating loop gets.
_BASELINES: dict[str, Recipe] = {
    "resnet": {"loss": "hinge", "lr": 1e-3, "steps": 1000},
    "r3gan": {"loss": "relativistic", "r1": 1.0, "r2": 1.0, "lr": 2e-3, "steps": 1500},
}

_NEWTON: Recipe = {"rtol": 1e-10, "damping": 0.0}
# Each game has defaults for all methods, and further defaults for some of them.
_GAMES: dict[str, tuple[Recipe, dict[str, Recipe]]] = {
    "poisson": ({"dtype": "float64", "lr": 1e-3}, {"acgd": {"lr": 1e-2, "beta": 0.95, "eps": 1e-14, "steps": 2000}}),
    "ipd": ({"base": "sgd", "lr": 1.0, "steps": 100}, {}),
    "gaussian": (
        {"dtype": "float64", "base": "sgd", "lr": 0.05, "steps": 200},
        {"gdn": _NEWTON, "follow-the-ridge": _NEWTON, "complete-newton": _NEWTON | {"lr": 1.0, "steps": 10}},
    ),
}


def expect_loose_solves(settings: Settings) -> None:
    """Silence the warning about solves that are limited to one iteration on purpose.

    The metrics still record their residuals.
    """
    if settings.max_iter == _LOOSE["max_iter"]:
        warnings.filterwarnings("ignore", "The solve stopped")


def recipe_for(settings: Settings, given: set[str]) -> Recipe:
    """Values for the settings and options that are not ``given``. Other models keep the classes' defaults."""
    name = settings.optimizer
    kind = kind_of(settings)
    model = settings.model or (None if settings.data in MIXTURES else DEFAULT_MODEL)
    if model in _GAMES:
        recipe = _GAMES[model][0] | _GAMES[model][1].get(name, {})
    elif model in (DEFAULT_MODEL, "dcgan", *_BASELINES):
        recipe = {"model": model} | _IMAGES | ON_IMAGES.get(name, _ADAM if takes_a_base(kind) else {})
        recipe |= _IN_TURNS_ON_IMAGES.get(name, {}) if settings.in_turns else {}
        recipe |= _BASELINES.get(model, {}) if kind is optim.Alternating and name != "sgd" else {}
        if "lr" in recipe and name not in _UNSCALED and (settings.width or 0) > WIDTH:
            recipe["lr"] = float(f"{recipe['lr'] * WIDTH / (settings.width or WIDTH):.2g}")
        # With BatchNorm, D would saturate at the full rate.
        if model == "dcgan" and name == "acgd" and "lr" not in given:
            recipe["lr_d"] = recipe["lr"] / 5
    else:
        return {}
    base = name if name in ("adam", "rmsprop", "sgd") else settings.base or recipe.get("base")
    unfitting = {"base"} if base == name or not takes_a_base(kind) else set()
    unfitting |= set() if base in ("adam", None) else {"betas"}
    return {key: value for key, value in recipe.items() if key not in given | unfitting}
