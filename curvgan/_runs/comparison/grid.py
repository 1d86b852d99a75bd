"""A comparison's methods, and the *places* in its grid at which they run. A place is one value for each option."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from curvgan._core.errors import UsageError
from curvgan._core.flags import as_typed, flag
from curvgan._runs.options.asked import Asked
from curvgan._runs.recipes.building import function_of, is_builtin
from curvgan._runs.recipes.defaults import recipe_for
from curvgan._runs.recipes.optimizers import BASES, default_base, keyword_options, kind_of, takes_a_base, takes_turns
from curvgan._runs.settings.fields import FIELDS, METHOD_FLAGS, Settings
from curvgan._runs.sources import user_files
from curvgan._runs.sources.objects import Given, name_or_object

Axes = dict[str, list[Any]]
Place = dict[str, Any]
MAX_RUNS = 10_000
RATES = "lr", "lr_g", "lr_d", "player_lr"


class Contestant(NamedTuple):
    """One method of a comparison.

    Attributes:
        name: What tables call it.
        words: The command-line words that tell it from other methods in the comparison's folder.
        asked: Its own options, together with those that all methods share.
        own_names: The names of its own options, which take precedence over the comparison's grid.
        grid: Its own grid, which adds to the comparison's and takes precedence over it.
    """

    name: str
    words: str
    optimizer: str | Given
    asked: Asked
    own_names: frozenset[str]
    grid: Mapping[str, Iterable[object]] = {}

    def asked_at(self, place: Mapping[str, object]) -> Asked:
        return self.asked.having({"optimizer": self.optimizer, **place})

    def words_at(self, place: Mapping[str, object]) -> str:
        return self.words + as_flags(place)


def as_flags(options: Mapping[str, object]) -> str:
    return "".join(f" {as_typed(name)} {as_words(value)}" for name, value in sorted(options.items()))


def as_words(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def axes_of(methods: Sequence[Contestant], grid: Mapping[str, Iterable[object]]) -> list[Axes]:
    """Return, for each method, the grid's values of those options that it has."""
    shared = _checked(grid)
    found = []
    for method in methods:
        own = {name: values for name, values in shared.items() if name not in method.own_names and _has(method, name)}
        own |= _checked(method.grid)
        if "lr" in shared or "lr" in own:
            for name in sorted(method.asked.names().intersection(RATES)):
                raise UsageError(
                    f"{flag(name)} does not apply to one run of a comparison. {flag('rates')} sets all rates."
                )
        for name in sorted(own.keys() & method.asked.names()):
            raise UsageError(f"{flag(name)} has one value, and is also in {flag('grid')}. Leave one of those out.")
        for name in sorted({*own, *method.asked.names()}.intersection(_not_passed_on())):
            raise UsageError(f"{flag(name)} does not apply to one run of a comparison. {_not_passed_on()[name]}")
        found.append(own)
    for name in (name for name in shared if not any(name in own for own in found)):
        raise UsageError(
            f"{flag('grid')} has {name!r}, which no method and no model here leaves open: none has that option, or "
            "each sets it itself. Check its spelling."
        )
    return found


def _not_passed_on() -> dict[str, str]:
    """Return the advice for each setting that a comparison decides itself."""
    return {
        "optimizer": f"Name it in {flag('methods')}.",
        "seed": f"Use {flag('seeds')}.",
        **dict.fromkeys(("steps", "out"), "Give it once, for all methods."),
        **dict.fromkeys(("overwrite", "new_data", "new_code"), f"Use {flag('redo')}, or choose another {flag('out')}."),
        **dict.fromkeys(("tensorboard", "checkpoint_every", "sample_every", "snapshot_every"), "Leave it out."),
    }


def count_of(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def places_in(axes: Axes) -> Iterator[Place]:
    """Yield each combination of the options' values, leaving the learning rate out."""
    others = {name: values for name, values in axes.items() if name != "lr"}
    return (dict(zip(others, values, strict=True)) for values in itertools.product(*others.values()))


def _checked(grid: Mapping[str, Iterable[object]]) -> Axes:
    """Return the grid's values in the form in which settings hold them, without repeats."""
    axes: Axes = {}
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise UsageError(
                f"{flag('grid')} has {name!r}: {values!r}. Give a list of values, or leave it out of the grid."
            )
        by_words: dict[str, object] = {}
        for count, value in enumerate(values):
            if count == MAX_RUNS:
                raise UsageError(
                    f"{flag('grid')} has more values of {name!r} than the limit of {MAX_RUNS:,} runs. Give fewer."
                )
            plain = Asked().having({name: value}).value_of(name)
            known = by_words.setdefault(as_words(plain), plain)
            if getattr(known, "target", None) is not getattr(plain, "target", None):
                raise UsageError(
                    f"{flag('grid')} has two of {name!r} that are called {plain}. Make them methods with names."
                )
        if not by_words:
            raise UsageError(f"{flag('grid')} has no value for {name!r}. Give some, or leave it out.")
        axes[name] = list(by_words.values())
    for rate in (rate for rate in axes.get("lr", ()) if not 0 < rate < math.inf):
        raise UsageError(f"{flag('rates')} must be a finite number above zero, not {rate}.")
    return axes


def _has(method: Contestant, name: str) -> bool:
    """Whether this option changes the method's runs."""
    if name in FIELDS and name not in METHOD_FLAGS:
        return True
    settings = method.asked_at({}).over(Settings())
    kind = kind_of(settings)
    names = {parameter.name for parameter in keyword_options(kind)}
    if takes_a_base(kind):
        recipe = recipe_for(settings, set(method.asked.settings))
        base = settings.base or recipe.get("base") or default_base(settings.optimizer)
        names |= {"betas"} if base == "adam" else set()
        names |= set() if settings.optimizer in BASES else {"base"}
    names |= {"critic_steps"} if takes_turns(settings) else set()
    if name not in names and not is_builtin(settings.model):
        names |= {
            parameter.name for parameter in user_files.options_of(function_of(name_or_object(settings, "model"), 0))
        }
    return name in names
