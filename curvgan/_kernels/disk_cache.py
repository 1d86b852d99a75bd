"""The cache on disk, which holds what one process has worked out so that the next can reuse it."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from curvgan._kernels.cache_folder import cache_folder, is_private
from curvgan._kernels.toolchain import CppCompiler, NoCompilerError, compiler

_DIGEST = 16


# Each kind of entry is invalid once the code in this folder of the package changes. A library needs no folder, since
# its key holds all of its code.
_DEPENDS_ON = {"library": None, "kernel": "_kernels", "statistics": "_runs/scores"}


@cache
def _installation(kind: str, built_by: CppCompiler | None) -> bytes:
    """Return a digest that changes with PyTorch, the compiler, the processor's kind, and curvgan's own code."""
    folder = _DEPENDS_ON.get(kind, ".")
    files = [] if folder is None else (Path(__file__).parents[1] / folder).rglob("*")
    sources = sorted(path for path in files if path.suffix in (".py", ".cpp", ".h"))
    processor = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    machine = torch.__version__, platform.python_version(), platform.libc_ver(), processor, built_by
    return _digest(repr(machine).encode() + b"".join(path.read_bytes() for path in sources))


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_DIGEST).digest()


def _place(kind: str, key: object) -> Path:
    try:
        built_by = compiler()
    except NoCompilerError:
        built_by = None
    return cache_folder() / f"{kind}-{_digest(_installation(kind, built_by) + repr(key).encode()).hex()}"


def read(kind: str, key: object) -> bytes | None:
    """Return an entry, or ``None`` if it is missing or damaged, or if another user may have written it."""
    with suppress(OSError), _place(kind, key).open("rb") as file:
        stored = file.read()
        if is_private(os.fstat(file.fileno())) and stored[:_DIGEST] == _digest(stored[_DIGEST:]):
            with suppress(OSError):
                os.utime(file.name)  # This tells trim that the entry is in use.
            return stored[_DIGEST:]
    return None


def write(kind: str, key: object, content: bytes) -> None:
    """Store an entry. A failure is ignored, since it only costs a later process some time."""
    with suppress(OSError):
        place = _place(kind, key)
        with tempfile.NamedTemporaryFile(dir=place.parent, delete=False) as file:
            file.write(_digest(content) + content)
        Path(file.name).replace(place)


def trim(kind: str, most_bytes: int) -> None:
    """Delete the entries of a kind that were used longest ago, until the rest fit. The latest always stays."""
    with suppress(OSError):
        entries = {path: path.stat() for path in cache_folder().glob(f"{kind}-*")}
        total = 0
        for place, path in enumerate(sorted(entries, key=lambda path: -entries[path].st_mtime)):
            total += entries[path].st_size
            if place and total > most_bytes:
                path.unlink(missing_ok=True)


def remembered(
    kind: str, key: object, make: Callable[[bytes | None], bytes], holds: Callable[[bytes], bool] = bool
) -> bytes:
    """Return an entry, and ``make`` it from the old one if that is missing or no longer ``holds``.

    If another process finishes first, its answer is used.
    """
    old = read(kind, key)
    if old is not None and holds(old):
        return old
    own = make(old)
    meanwhile = read(kind, key)
    write(kind, key, content := meanwhile if meanwhile and meanwhile != old else own)
    return content
