"""Which of the user's own files a model or an optimizer is made of, and whether they have been edited."""

import ast
import hashlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from curvgan._origins import is_users_file, is_users_module

ENTRY = "__main__"  # the name of the file that a flag gives, since that is run as a script
# A digest for each module, by the name that it is imported under. So it still holds when the files have moved.
Digests = dict[str, str]

_imported_by: dict[Path, set[str]] = {}  # what running a file was seen to import, also by computed names
_as_imported: dict[Path, str] = {}  # each file's digest when this process last ran a file that imports it


def digests_of(entry: Path) -> Digests:
    """Of a file that has been loaded, and of the user's files that it imports, directly or not."""
    return {name: _digest(file) for name, file in _files_of(entry).items()}


def edited_files(entry: Path, stored: Mapping[str, str]) -> list[str]:
    """Those that are no longer as ``digests_of`` found them. A new import shows as an edit to the importing file."""
    files = {name: entry if name == ENTRY else _source_of(name, entry) for name in stored}
    return [str(file or name) for name, file in files.items() if file is None or _digest(file) != stored[name]]


@contextmanager
def importing_for(entry: Path) -> Iterator[None]:
    """For a block that runs this file or one of its functions."""
    before = set(sys.modules)
    try:
        yield
    finally:
        _imported_by.setdefault(entry, set()).update(filter(is_users_module, set(sys.modules) - before))
        for name, file in _files_of(entry).items():
            if name != ENTRY:
                _as_imported.setdefault(file, _digest(file))


def forget_stale_modules(entry: Path) -> None:
    """Python keeps a module after an edit, and when another folder has a file of that name. Both must be run anew."""
    importlib.invalidate_caches()
    loaded = {name: Path(file).resolve() for name, file in _users_modules()}
    files = _files_of(entry)
    files |= {name: _source_of(name, entry) or file for name, file in loaded.items() if file in _as_imported}
    is_edited = any(_digest(file) != digest for file, digest in _as_imported.items())
    if is_edited or any(loaded.get(name, file) != file for name, file in files.items()):
        # All of them go, since the others hold names from those that have changed.
        for name in (name for name, file in loaded.items() if name in files):
            del sys.modules[name]
        _as_imported.clear()


def _users_modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if name != ENTRY and isinstance(file, str) and is_users_file(name, file):
            yield name, file


def _files_of(entry: Path) -> dict[str, Path]:
    """The text is searched, so that an import inside a function counts before it has run."""
    files = {ENTRY: entry}
    waiting = [*_imported_by.get(entry, ()), *_imports_in(_text(entry), "")]
    while waiting:
        name = waiting.pop()
        waiting += [name.rpartition(".")[0]] if "." in name else []  # a package's own file runs first
        if name not in files and (file := _source_of(name, entry)) is not None:
            files[name] = file
            waiting += _imports_in(_text(file), name if file.stem == "__init__" else name.rpartition(".")[0])
    return files


@lru_cache(1024)
def _imports_in(text: bytes, package: str) -> tuple[str, ...]:
    """What follows ``from a import`` may be a module too, so it is listed."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # it is a compiled extension, or Python will name the slip itself
        return ()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        start = package.rsplit(".", node.level - 1)[0] if node.level else ""
        names += [".".join(filter(None, (start, node.module, alias.name))) for alias in node.names]
    return tuple(names)


def _source_of(name: str, entry: Path) -> Path | None:
    """The user's file that importing this name would run. Nothing is imported to find it."""
    first, *others = name.split(".")
    spec = PathFinder.find_spec(first, [str(entry.parent), *sys.path]) or _found_by_a_hook(first)
    for part in others:
        if (
            spec is None
            or not spec.submodule_search_locations
            or (spec.origin and not is_users_file(first, spec.origin))
        ):
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    if spec is None or not spec.has_location or spec.origin is None or not is_users_file(name, spec.origin):
        return None
    return Path(spec.origin).resolve()


def _found_by_a_hook(name: str) -> ModuleSpec | None:
    """As a package is that was installed in editable mode."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _text(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _digest(file: Path) -> str:
    """The same whichever line endings a checkout has."""
    return hashlib.blake2b(_text(file).replace(b"\r\n", b"\n"), digest_size=16).hexdigest()
