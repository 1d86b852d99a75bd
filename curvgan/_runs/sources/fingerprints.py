"""Digests of all that a run depends on besides its settings: the user's code, and the files that it reads."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._runs.settings.fields import PARTS, Settings
from curvgan._runs.sources import imports
from curvgan._runs.sources.objects import Given, name_or_object
from curvgan._runs.sources.user_files import file_of
from curvgan.data._listing import digest, list_files

Code = dict[str, imports.Digests]  # The digests of the user's files, under "model" and "optimizer".


def code_of(settings: Settings) -> Code:
    """Return the digests of the model's and the optimizer's files. Call this after both are built."""
    files = {part: file_of(getattr(settings, part)) for part in PARTS}
    return {part: imports.digests_of(file) for part, file in files.items() if file is not None}


def live_code_of(settings: Settings) -> Code:
    """Return the digests of a model and an optimizer that were given as objects, leaving out whatever training has
    changed.
    """
    specs = {part: name_or_object(settings, part) for part in PARTS}
    return {f"live {part}": spec.steady_digests() for part, spec in specs.items() if isinstance(spec, Given)}


def edits_since(code: Code | None, settings: Settings, parts: Iterable[str] = PARTS) -> list[str]:
    """The files, or the variables of an object, that are no longer as ``code_of`` and ``live_code_of`` found them."""
    edited = []
    for part in parts:
        spec = name_or_object(settings, part)
        if code and isinstance(spec, Given):
            edited += spec.changes_since(code.get(f"live {part}", {}))
        elif code and part in code:
            file = file_of(str(spec))
            edited += [f"the {part}"] if file is None else imports.edited_files(file, code[part])
    return list(dict.fromkeys(edited))


def _digest_of_all(paths: list[Path]) -> str:
    return digest([file for path in paths for file in (list_files(path) if path.is_dir() else [path])])


def digests_of_files(settings: Settings, flags: Collection[str] | None = None) -> dict[str, str]:
    """Return a digest of the files that each of the model's own flags names, or each of these ``flags``.

    Call this before the model is built, so that a file which it only writes does not count.
    """
    found = {}
    for name, value in (settings.model_options or {}).items():
        texts = [own for own in (value if isinstance(value, list | tuple) else [value]) if isinstance(own, str) and own]
        paths = [Path(text) for text in map(os.path.expanduser, texts) if _may_be_data(text)]
        if paths and name not in ("data", "data_b") and (flags is None or name in flags):
            with suppress(CurvganError, OSError):  # The model will report that itself, if it reads the folder.
                found[name] = _digest_of_all(paths)
    return found


def _may_be_data(text: str) -> bool:
    """Whether a flag names a file or a folder. A text such as "." or "/" holds the working folder, and all else too."""
    return os.path.isfile(text) or (os.path.isdir(text) and not Path.cwd().is_relative_to(Path(text).resolve()))


def changed_files(stored: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    return [f"the data in {flag(name)}" for name, own in stored.items() if present.get(name) != own]


def digest_of_data(settings: Settings) -> str | None:
    """Return a digest of the files that the settings name as the data of the user's model."""
    names = [name for name in (settings.data, settings.data_b) if name and os.path.isabs(name) and os.path.exists(name)]
    return _digest_of_all(list(map(Path, names))) if names else None
