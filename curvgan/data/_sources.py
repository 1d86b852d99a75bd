"""Opens a data set by its path."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan.data import _arrays, _folder, _labels, _listing
from curvgan.data._file_labels import LABEL_SUFFIXES
from curvgan.data._images import Images
from curvgan.data._listing import SUFFIXES
from curvgan.data._ranges import Guess, Range, obvious

# The training files of CIFAR and of the MNIST family, as they lie in a downloaded folder.
_CIFAR = re.compile(r"data_batch_\d+\.bin|train\.bin", re.IGNORECASE)
_IDX = re.compile(r".*train-images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
_PICKLED = re.compile(r"data_batch_\d")


def split_key(name: str | Path) -> tuple[Path, str | None]:
    """``file.npz:key`` names one array of an archive."""
    file, separator, key = str(name).rpartition(".npz:")
    return (Path(f"{file}.npz"), key) if separator and not Path(name).exists() else (Path(name), None)


def open_images(
    name: str | Path, size: int, channels: int | None, rule: Range | Guess = obvious, *, has_alpha: bool = False
) -> Images:
    """Open a data set.

    By default a grey set gets one channel, an array keeps its own number, and any other set gets three.
    """
    path, key = split_key(name)
    if not path.exists():
        raise CurvganError(f"There is no file or folder {path}. Give a path, or one of sample, ring and grid.")
    files = _chosen(path, _listing.list_files(path)) if path.is_dir() else [path]
    source = str(files[0] if len(files) == 1 else path)
    if files[0].name.lower().endswith(_listing.ARCHIVES):
        entries = _listing.list_archive(files[0], [*SUFFIXES, *LABEL_SUFFIXES])
        if not any(entry.path.suffix.lower() in SUFFIXES for entry in entries):
            pickled = any(_PICKLED.fullmatch(entry.path.name) for entry in entries)
            raise CurvganError(
                f"{source} {_arrays.CIFAR_PICKLES}" if pickled else f"{source} holds no image files. Unpack it first."
            )
        images = _folder.from_files(entries, files[0], size, channels, rule)
    elif pictures := [file for file in files if file.suffix.lower() in SUFFIXES]:
        root = path if path.is_dir() else path.parent
        images = _folder.from_files(_listing.on_disk(files), root, size, channels, rule)
        files = pictures
    else:
        arrays, keys = zip(*(_arrays.read_array(file, key) for file in files), strict=True)
        source += f", key {keys[0]!r}" if keys[0] else ""
        images = _arrays.from_array(
            arrays[0] if len(arrays) == 1 else np.concatenate(arrays), source, size, channels, rule, has_alpha
        )
        images.read_labels = partial(_labels.from_packed, files, keys[0], len(images), source)
    if images.channels in (2, 4) and "channels" not in images.reading:
        raise CurvganError(
            f"{flag('channels')} {channels} is for an array with as many, and {source} is none. Use 1 or 3."
        )
    images.source = source
    images.files = files
    return images


def _chosen(folder: Path, files: Sequence[Path]) -> Sequence[Path]:
    """Choose a folder's data: its image files, or else its one packed data set, if any images beside that are only a
    few strays.
    """
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    sets: dict[Path, dict[str, Path]] = {}
    for file in files:
        plain = file.name.removesuffix(".gz")  # A file often lies beside its own zipped copy.
        if _CIFAR.fullmatch(file.name) or _IDX.fullmatch(file.name):
            sets.setdefault(file.parent if _CIFAR.fullmatch(file.name) else file.with_name(plain), {})[plain] = file
    if len(sets) > 1:
        raise CurvganError(f"{folder} holds several data sets: {', '.join(map(str, sets))}. Name one of them.")
    if sets and len(pictures) < 100:
        return list(next(iter(sets.values())).values())
    if not sets and len(pictures) < 100 and (pickled := [file for file in files if _PICKLED.fullmatch(file.name)]):
        raise CurvganError(f"{pickled[0]} {_arrays.CIFAR_PICKLES}")
    packed = [file for own in sets.values() for file in own.values()]
    packed += [file for file in files if file.name.lower().endswith((".npy", ".npz", *_listing.ARCHIVES))]
    if pictures:
        largest = max(packed, key=lambda file: file.stat().st_size, default=None)
        if largest and (sets or largest.stat().st_size > 4 * sum(file.stat().st_size for file in pictures)):
            raise CurvganError(
                f"{folder} holds {len(pictures)} image files, and also {largest}, which may be the data. Name that "
                "file, or a folder with the images alone."
            )
        return files
    if len(packed) != 1:
        raise CurvganError(
            f"{folder} holds no images. Use PNG, JPEG, BMP, GIF, TIFF or WebP, or name an array or archive file."
        )
    return packed
