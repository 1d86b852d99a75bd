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

from curvgan._core.origins import is_users_file, is_users_module

ENTRY = "__main__"  # The file that a flag names gets this module name, since it is run as a script.
# A digest for each module, by the name that it is imported under. So it still holds when the files have moved.
Digests = dict[str, str]

# The modules that each file imported when it was run, including those with computed names.
_imported_by: dict[Path, set[str]] = {}
_as_imported: dict[Path, str] = {}  # Each file's digest at the time when this process imported it.


def digests_of(entry: Path) -> Digests:
    """Return digests of a loaded file, and of the user's files that it imports directly or indirectly."""
    return {name: _digest(file) for name, file in _files_of(entry).items()}


def edited_files(entry: Path, stored: Mapping[str, str]) -> list[str]:
    """Return the files that no longer match their digests. A new import shows as an edit to the importing file."""
    files = {name: entry if name == ENTRY else _source_of(name, entry) for name in stored}
    return [str(file or name) for name, file in files.items() if file is None or _digest(file) != stored[name]]


@contextmanager
def importing_for(entry: Path) -> Iterator[None]:
    """Record what this block imports, while it runs the file or one of its functions."""
    before = set(sys.modules)
    try:
        yield
    finally:
        _imported_by.setdefault(entry, set()).update(filter(is_users_module, set(sys.modules) - before))
        for name, file in _files_of(entry).items():
            if name != ENTRY:
                _as_imported.setdefault(file, _digest(file))


def forget_stale_modules(entry: Path) -> None:
    """Drop cached modules whose file was edited, or that came from another folder with a file of the same name."""
    importlib.invalidate_caches()
    loaded = {name: Path(file).resolve() for name, file in _users_modules()}
    files = _files_of(entry)
    files |= {name: _source_of(name, entry) or file for name, file in loaded.items() if file in _as_imported}
    is_edited = any(_digest(file) != digest for file, digest in _as_imported.items())
    if is_edited or any(loaded.get(name, file) != file for name, file in files.items()):
        # All of them are dropped, since the others hold names from those that have changed.
        for name in (name for name, file in loaded.items() if name in files):
            del sys.modules[name]
        _as_imported.clear()


def _users_modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if name != ENTRY and isinstance(file, str) and is_users_file(name, file):
            yield name, file


def _files_of(entry: Path) -> dict[str, Path]:
    """Find the user's files that this file imports.

    Its text is searched, so an import inside a function counts before it has run.
    """
    files = {ENTRY: entry}
    waiting = [*_imported_by.get(entry, ()), *_imports_in(_text(entry), "")]
    while waiting:
        name = waiting.pop()
        # Importing a module runs its package's __init__ first.
        waiting += [name.rpartition(".")[0]] if "." in name else []
        if name not in files and (file := _source_of(name, entry)) is not None:
            files[name] = file
            waiting += _imports_in(_text(file), name if file.stem == "__init__" else name.rpartition(".")[0])
    return files


@lru_cache(1024)
def _imports_in(text: bytes, package: str) -> tuple[str, ...]:
    """Return the names that a source text imports.

    The ``b`` in ``from a import b`` may be a module too, so ``a.b`` is listed.
    """
    try:
        nodes = list(ast.walk(ast.parse(text)))
    # The file is a compiled extension, or else Python will report the syntax error itself.
    except (SyntaxError, ValueError):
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
    """Find a module through an import hook, as a package that is installed in editable mode needs."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _text(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _digest(file: Path) -> str:
    """Return a digest of the file that does not depend on its line endings."""
    return hashlib.blake2b(_text(file).replace(b"\r\n", b"\n"), digest_size=16).hexdigest()
