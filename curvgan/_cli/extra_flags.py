"""Flags that only a method's or a model's own signature declares."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import field, make_dataclass

import tyro

from curvgan._runs.sources.option_types import flag_type, with_paths_as_text


def typed_names(words: Sequence[str]) -> frozenset[str]:
    names = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return frozenset(names | {name.removeprefix("no_") for name in names})


def parse(
    words: Sequence[str], declared: Sequence[inspect.Parameter], known: Mapping[str, object]
) -> dict[str, object]:
    """Return the value of each parameter that a flag can set: from ``words``, else ``known``, else its default."""
    fields = []
    for parameter in {parameter.name: with_paths_as_text(parameter) for parameter in declared}.values():
        if (kind := flag_type(parameter)) is not None:
            default = known.get(parameter.name, parameter.default)
            default = tuple(default) if isinstance(default, list) else default
            fields.append((parameter.name, kind, field() if default is parameter.empty else field(default=default)))
    options = make_dataclass("Options", fields, kw_only=True)
    return dict(vars(tyro.cli(options, args=list(words), prog="curvgan")))
