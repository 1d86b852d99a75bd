"""Flags that only a method's or a model's own signature declares."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import tyro

from curvgan._training.user_files import takes_a_path

_SIMPLE = bool, int, float, str


def parse(words: Sequence[str], declared: Sequence[inspect.Parameter], known: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each parameter that a flag can set: from ``words``, or else ``known``, or else its default."""
    fields = []
    for parameter in {parameter.name: parameter for parameter in declared}.values():
        if takes_a_path(parameter):  # kept as text, which config.json can hold
            text = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
            parameter = parameter.replace(annotation=str, default=text)
        if (kind := _flag_type(parameter)) is not None:
            default = known.get(parameter.name, parameter.default)
            default = tuple(default) if isinstance(default, list) else default
            fields.append((parameter.name, kind, field() if default is parameter.empty else field(default=default)))
    options = make_dataclass("Options", fields, kw_only=True)
    return dict(vars(tyro.cli(options, args=list(words), prog="curvgan")))


def _flag_type(parameter: inspect.Parameter) -> Any:
    """The annotation's simple part, or else the default's type."""
    annotation, default = parameter.annotation, parameter.default
    parts = (annotation,) if get_origin(annotation) in (None, Literal, tuple) else get_args(annotation)
    simple = [part for part in parts if part in _SIMPLE or get_origin(part) in (Literal, tuple)]
    if not simple and (annotation is parameter.empty or isinstance(annotation, str)):
        # A default of 1 does not mean that 0.5 is wrong.
        simple = [int | float if type(default) is int else type(default)] if type(default) in _SIMPLE else []
        simple = [int | float | str] if default is None or default is parameter.empty else simple
    if not simple or not (default is None or default is parameter.empty or isinstance(default, (*_SIMPLE, tuple))):
        return None
    return simple[0] | None if default is None else simple[0]
