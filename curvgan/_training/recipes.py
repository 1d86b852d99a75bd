"""The defaults of ``curvgan train`` for each method on a built-in model. A run stores what it used of them."""

from typing import Any

from curvgan import optim
from curvgan._training.optimizers import kind_of, takes_a_base
from curvgan._training.settings import MIXTURES, Settings

Recipe = dict[str, Any]

DEFAULT_MODEL, WIDTH = "dcgan-lean", 16
_IMAGES: Recipe = {"width": WIDTH, "batch_size": 32, "ema": 0.99, "steps": 2000}
_ADAM: Recipe = {"lr": 2e-3, "betas": (0.0, 0.9)}
_LOOSE: Recipe = {"rtol": 0.1, "max_iter": 1}
ON_IMAGES: dict[str, Recipe] = {
    "adam": _ADAM,
    "acgd": {"lr": 2e-3, "beta": 0.9, "eps": 1e-8, **_LOOSE},
}
_UNSCALED = "sgd", "cgd", "lead", "follow-the-ridge", "gdn", "complete-newton"  # their steps shrink with the gradients

# The usual training of each model, which the alternating loop gets.
_BASELINES: dict[str, Recipe] = {
    "resnet": {"loss": "hinge", "lr": 1e-3, "steps": 1000},
    "r3gan": {"loss": "relativistic", "r1": 0.05, "r2": 0.05, "lr": 2e-3, "steps": 600},
}

_NEWTON: Recipe = {"rtol": 1e-10, "damping": 0.0}
_GAMES: dict[str, tuple[Recipe, dict[str, Recipe]]] = {  # for all methods, and for some
    "poisson": ({"dtype": "float64", "lr": 1e-3}, {"acgd": {"lr": 1e-2, "eps": 1e-8, "steps": 2000}}),
    "ipd": ({"base": "sgd", "lr": 1.0, "steps": 100}, {}),
    "gaussian": (
        {"dtype": "float64", "base": "sgd", "lr": 0.05, "steps": 200},
        {"gdn": _NEWTON, "follow-the-ridge": _NEWTON, "complete-newton": _NEWTON | {"lr": 1.0, "steps": 10}},
    ),
}


def recipe_for(settings: Settings, given: set[str]) -> Recipe:
    """Values for the settings and options that are not ``given``. Other models keep the classes' defaults."""
    name, kind = settings.optimizer, kind_of(settings.optimizer)
    model = settings.model or (None if settings.data in MIXTURES else DEFAULT_MODEL)
    if model in _GAMES:
        recipe = _GAMES[model][0] | _GAMES[model][1].get(name, {})
    elif model in (DEFAULT_MODEL, "dcgan", *_BASELINES):
        recipe = {"model": model} | _IMAGES | ON_IMAGES.get(name, _ADAM if takes_a_base(kind) else {})
        recipe |= _BASELINES.get(model, {}) if kind is optim.Alternating and name != "sgd" else {}
        if "lr" in recipe and name not in _UNSCALED and (settings.width or 0) > WIDTH:
            recipe["lr"] = float(f"{recipe['lr'] * WIDTH / (settings.width or WIDTH):.2g}")
    else:
        return {}
    base = name if name in ("adam", "rmsprop", "sgd") else settings.base or recipe.get("base")
    unfitting = {"base"} if base == name or not takes_a_base(kind) else set()
    unfitting |= set() if base in ("adam", None) else {"betas"}
    return {key: value for key, value in recipe.items() if key not in given | unfitting}
