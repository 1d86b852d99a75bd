"""What a caller asks of a run, in keywords or in flags, before any default is filled in."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from curvgan import optim
from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._game.game import Game
from curvgan._runs.model.setup import Setup
from curvgan._runs.scores.features import name_of
from curvgan._runs.settings.fields import FIELDS, PARTS, Settings, settings_checker
from curvgan._runs.sources.objects import Given
from curvgan._runs.sources.option_types import flag_type, with_paths_as_text

# A run works these out by itself.
_FILLED_IN = "options", "model_options", "classes", "class_names", "class_counts", "withheld_flags"
_SIMPLE = bool, int, float, str, type(None)
Values = Mapping[str, Any]


def _defaults(declared: Sequence[inspect.Parameter], known: Values) -> dict[str, object]:
    """The values that the command line would store for these options, where no flag is given."""
    values = {}
    for parameter in map(with_paths_as_text, declared):
        if parameter.name in known or (flag_type(parameter) and parameter.default is not parameter.empty):
            value = known.get(parameter.name, parameter.default)
            values[parameter.name] = tuple(value) if isinstance(value, list) else value
    return values


class Flags(NamedTuple):
    """The command-line flags that can be parsed only once the model's or the method's signature is known."""

    names: frozenset[str] = frozenset()
    read: Callable[[Sequence[inspect.Parameter], Values], dict[str, object]] = _defaults


class Asked(NamedTuple):
    """``settings`` has fields of ``Settings``, and ``options`` has keywords for the model or the method.

    ``objects`` has a model or a method that was given as an object. Its name is among the settings.
    """

    settings: Values = {}
    options: Values = {}
    flags: Flags = Flags()
    objects: Mapping[str, Given] = {}

    def over(self, settings: Settings) -> Settings:
        return dataclasses.replace(settings, **self.settings, given_objects=self.objects)

    def value_of(self, name: str) -> object:
        return {**self.settings, **self.options, **self.objects}[name]

    def names(self) -> set[str]:
        return {*self.settings, *self.options, *self.flags.names}

    def having(self, keywords: Values) -> "Asked":
        """Return a copy that also has these keywords, as a Python caller gives them."""
        given = dict(keywords)
        if "optimizer" in given:
            given["optimizer"], bound = optimizer_of(given["optimizer"])
            given = bound | given
        if "model" in given:
            given["model"] = _model_of(given["model"])
        for name in given.keys() & _FILLED_IN:
            raise UsageError(
                f"{name} is filled in by the run. Give each option as a keyword of its own, as in lam=0.1."
            )
        objects = {part: own for part, own in self.objects.items() if part not in given}
        objects |= {part: own for part in PARTS if isinstance(own := given.get(part), Given)}
        given |= {part: own.name for part, own in objects.items() if part in given}
        settings = _validated({name: as_plain(value) for name, value in given.items() if name in FIELDS})
        options = {name: _storable(name, value) for name, value in given.items() if name not in FIELDS}
        return Asked({**self.settings, **settings}, {**self.options, **options}, self.flags, objects)

    def values_of(self, declared: Sequence[inspect.Parameter], known: Values) -> dict[str, object]:
        """The value of each declared option: as asked, or else as ``known``, or else its default."""
        names = [parameter.name for parameter in declared]
        for name in sorted(self.options.keys() - set(names)):
            close = difflib.get_close_matches(name, [*names, *FIELDS], 1)
            raise UsageError(
                f"{name!r} is no setting of a run, and no parameter of this model or method. "
                + (f"Did you mean {close[0]!r}?" if close else "Leave it out.")
            )
        return self.flags.read(declared, {**known, **self.options}) | dict(self.options)


def _model_of(model: object) -> str | Given | None:
    if model is None or isinstance(model, str | Given):
        return model
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], Game)
    if isinstance(model, torch.nn.Module) or not (is_pair or isinstance(model, Setup) or callable(model)):
        raise UsageError(
            f"The model is a {type(model).__name__}. Give a curvgan.Setup(game, batches), a function that returns one, "
            "or a built-in model's name."
        )
    return Given(model, name_of(model) if callable(model) else "<Setup>")


def optimizer_of(given: object) -> tuple[str | Given, dict[str, object]]:
    """Return the optimizer's name, and those options bound by a ``partial`` that a run can store."""
    if isinstance(given, str | Given):
        return given, {}
    kind: Any = given.func if isinstance(given, partial) and not given.args else given
    bound = dict(given.keywords) if isinstance(given, partial) else {}
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and not _is_a_method(kind):
        raise UsageError(
            f"{kind.__name__} is a plain torch optimizer, which cannot train a game by itself. For the usual "
            "alternating loop, pass optimizer='adam', 'rmsprop' or 'sgd'. To use it under another method, pass "
            "its name as base=."
        )
    if not _is_a_method(kind):
        raise UsageError(
            f"The optimizer is a {type(given).__name__}. Give a name, or a subclass of optim.DirectionOptimizer "
            "itself, since each run builds its own. Options can be keywords, or be bound by functools.partial."
        )
    objects = {name: value for name, value in bound.items() if name not in FIELDS and not _is_storable(as_plain(value))}
    stored = {name: value for name, value in bound.items() if name not in objects}
    if objects:
        members = {"__init__": partialmethod(kind.__init__, **objects), "__module__": "__main__"}
        with_objects = type(kind.__name__, (kind,), members)  # This subclass counts as the user's own class.
        return Given(with_objects, name_of(kind)), stored
    built_in = (name for name, method in optim.METHODS.items() if method.kind is kind)
    return next(built_in, None) or Given(kind, name_of(kind)), stored


def _is_a_method(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, optim.DirectionOptimizer)


def as_plain(value: object) -> Any:
    """Convert a path, a device, a dtype, or a NumPy or PyTorch number to a value that JSON can hold."""
    if isinstance(value, PurePath | torch.device):
        return str(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and not value.dim()):
        return value.item()
    return tuple(map(as_plain, value)) if isinstance(value, tuple | list) else value


def _is_storable(value: object) -> bool:
    return all(type(own) in _SIMPLE for own in (value if isinstance(value, tuple) else [value]))


def _storable(name: str, value: object) -> object:
    if isinstance(value, torch.dtype | torch.device) or not _is_storable(as_plain(value)):
        raise UsageError(
            f"{name} is a {type(value).__name__}, which a run's config.json cannot hold. Bind it to the model's "
            f"function or to the method with functools.partial(..., {name}=...)."
        )
    return as_plain(value)


def _validated(settings: dict[str, object]) -> dict[str, object]:
    from pydantic import ValidationError

    try:
        checked = settings_checker().validate_python(settings)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise UsageError(f"{flag(name)} cannot be {settings[name]!r}. {error.errors()[0]['msg']}.") from None
    return {name: getattr(checked, name) for name in settings}
