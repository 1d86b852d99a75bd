"""Checks of flags, made before any work."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from curvgan._backends import resolve
from curvgan._errors import CurvganError, UsageError


@contextmanager
def blamed_on_flags() -> Iterator[None]:
    try:
        yield
    except CurvganError as error:
        raise UsageError(error) from error


def require_positive(flag: str, value: float | None) -> None:
    if value is not None and value < 1:
        raise UsageError(f"{flag} must be at least 1, not {value}.")


def require_backends(names: Iterable[str]) -> None:
    with blamed_on_flags():
        for name in names:
            resolve(name)


def require_writable(flag: str, path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {flag} {path}: {error.strerror}. Choose another place.") from error


def require_image(flag: str, path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{flag} {path} has no known image suffix. End it in .png, .svg or .pdf.")
    require_writable(flag, path)


def device_named(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda" and number >= torch.cuda.device_count():
        raise UsageError(
            f"There is no device cuda:{number}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)
