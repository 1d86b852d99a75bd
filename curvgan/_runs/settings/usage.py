"""Checks of settings, made before any work. Messages name a setting as its flag."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from curvgan._backends import resolve
from curvgan._core.errors import CurvganError, UsageError
from curvgan._core.flags import flag

LIMITS = {"batch_size": 65_536, "width": 4096, "image_size": 1024, "k": 200, "batches": 256, "repeats": 10_000}


@contextmanager
def blamed_on_flags() -> Iterator[None]:
    try:
        yield
    except CurvganError as error:
        raise UsageError(error) from error


def require_count(name: str, value: int | None) -> None:
    if value is not None and not isinstance(value, int):
        raise UsageError(f"{flag(name)} must be an int, not {value!r}.")
    if value is not None and value < 1:
        raise UsageError(f"{flag(name)} must be at least 1, not {value}.")
    if value is not None and value > LIMITS.get(name, value):
        raise UsageError(f"{flag(name)} is {value:,}, and the limit is {LIMITS[name]:,}. Lower it.")


def require_backends(names: Iterable[str]) -> None:
    with blamed_on_flags():
        for name in names:
            resolve(name)


def require_writable(name: str, path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{name} {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {name} {path}: {error.strerror}. Choose another place.") from error


def require_image(name: str, path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{name} {path} has no known image suffix. End it in .png, .svg or .pdf.")
    require_writable(name, path)
