"""Which parameters of a model's function or of a method are options that a run stores."""

import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

from curvgan._runs.sources.user_files import takes_a_path

_SIMPLE = bool, int, float, str


def with_paths_as_text(parameter: inspect.Parameter) -> inspect.Parameter:
    """Return the parameter with a path type replaced by ``str``, which config.json can hold."""
    if not takes_a_path(parameter):
        return parameter
    text = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
    return parameter.replace(annotation=str, default=text)


def flag_type(parameter: inspect.Parameter) -> object:
    """Return the type of a parameter's flag, from its annotation or its default, or ``None`` if it gets no flag."""
    annotation = parameter.annotation
    default = parameter.default
    parts = (annotation,) if get_origin(annotation) in (None, Literal, tuple) else get_args(annotation)
    simple = [part for part in parts if part in _SIMPLE or get_origin(part) in (Literal, tuple)]
    if not simple and (annotation is parameter.empty or isinstance(annotation, str)):
        # A default of 1 does not mean that 0.5 is wrong.
        simple = [int | float if type(default) is int else type(default)] if type(default) in _SIMPLE else []
        simple = [int | float | str] if default is None or default is parameter.empty else simple
    if not simple or not (default is None or default is parameter.empty or isinstance(default, (*_SIMPLE, tuple))):
        return None
    return simple[0] | None if default is None else simple[0]
