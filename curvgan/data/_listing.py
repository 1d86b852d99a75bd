"""The files in a folder or an archive."""

import hashlib
import io
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import IO, NamedTuple, TypeVar

from curvgan._core.errors import CurvganError

SUFFIXES = frozenset(".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .tga".split())  # noqa: SIM905

Item = TypeVar("Item")

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_HASHED_BYTES = 1 << 30
_BLOCK = 1 << 20
MAX_UNPACKED_BYTES = 8 << 30


def require_fitting(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise CurvganError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Unpack it: .npy files, folders, and zip or "
            "plain tar archives are streamed."
        )


class Entry(NamedTuple):
    path: PurePath  # For a file inside an archive, this continues the archive's own path.
    open: Callable[[], IO[bytes]]


def spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: -(-len(items) // count) or 1]


def list_files(folder: Path) -> list[Path]:
    """List a folder's files in an order that is the same on every system.

    Hidden files and curvgan's own runs are skipped.
    """
    found: list[Path] = []
    seen: set[str] = set()

    def refuse(error: OSError) -> None:
        raise CurvganError(f"Cannot list {error.filename}: {error.strerror}. Fix its permissions, or move it away.")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_run = (
            bool(seen) and "samples" in folders and (".lock" in names or {"config.json", "checkpoint.pt"} <= set(names))
        )
        skipped = is_run or os.path.realpath(root) in seen  # A link may lead back to a folder that was already listed.
        seen.add(os.path.realpath(root))
        folders[:] = [] if skipped else sorted(name for name in folders if not name.startswith(_HOUSEKEEPING))
        found += [] if skipped else [Path(root, name) for name in names if not name.startswith(".")]
    for path in (path for path in found if not path.exists()):
        raise CurvganError(f"{path} is a link to {path.readlink()}, which is missing. Fix the link, or remove it.")
    return sorted(found, key=_order)


def _order(path: PurePath) -> str:
    return unicodedata.normalize("NFC", path.as_posix()).casefold()


def _read(path: Path) -> IO[bytes]:
    return path.open("rb")


def on_disk(paths: Iterable[Path]) -> list[Entry]:
    return [Entry(path, partial(_read, path)) for path in paths]


def list_archive(path: Path, suffixes: Iterable[str]) -> list[Entry]:
    """Nothing is unpacked to disk. A compressed tar has no index, so its files with these suffixes stay in memory."""
    openers: dict[str, Callable[[], IO[bytes]]] = {}
    try:
        if path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(path)
            openers = {info.filename: partial(archive.open, info) for info in archive.infolist() if not info.is_dir()}
        else:
            with tarfile.open(path) as tar:
                held = 0
                for member in (member for member in tar if member.isfile() or member.islnk() or member.issym()):
                    if path.suffix.lower() == ".tar" and member.isfile() and isinstance(tar.fileobj, io.BufferedReader):
                        openers[member.name] = partial(_stretch, path, member.offset_data, member.size)
                    elif member.name.lower().endswith(tuple(suffixes)):
                        require_fitting(path, held := held + member.size)
                        openers[member.name] = partial(io.BytesIO, (tar.extractfile(member) or io.BytesIO()).read())
                    else:
                        openers[member.name] = io.BytesIO
    except (OSError, EOFError, KeyError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
        raise CurvganError(f"{path} is not a readable archive ({error}). Fetch or pack it again.") from error
    shown = (name for name in openers if not any(part.startswith(_HOUSEKEEPING) for part in PurePath(name).parts))
    return sorted(
        (Entry(path / name.lstrip("/"), openers[name]) for name in shown), key=lambda entry: _order(entry.path)
    )


def _stretch(path: Path, start: int, size: int) -> IO[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        return io.BytesIO(file.read(size))


def digest(files: Sequence[Path]) -> str:
    """Return a digest of the files' contents, but not their names.

    Beyond 1 GiB it reads only the sizes and some evenly spread blocks.
    """
    sizes = [path.stat().st_size for path in files]
    blocks = [(path, start) for path, size in zip(files, sizes, strict=True) for start in range(0, size, _BLOCK)]
    total = hashlib.blake2b(repr(sizes).encode(), digest_size=16)
    for path, start in blocks if sum(sizes) <= _HASHED_BYTES else spread(blocks, 256):
        total.update(_stretch(path, start, _BLOCK).read())
    return total.hexdigest()
