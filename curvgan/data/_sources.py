"""Opens a data set by its path."""

import re
from pathlib import Path

import numpy as np

from curvgan._errors import CurvganError
from curvgan.data import _arrays, _folder
from curvgan.data._images import Images

# The training files of CIFAR and of the MNIST family, as they lie in a downloaded folder.
_PACKED = re.compile(r"data_batch_\d+\.bin|train\.bin|.*train-images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)


def open_images(path: Path, size: int, channels: int | None) -> Images:
    """Without ``channels``, a set has one if it is all grey, and else three."""
    if not path.exists():
        raise CurvganError(f"There is no file or folder {path}. Give a path, or one of sample, ring and grid.")
    files = _folder.list_files(path) if path.is_dir() else [path]
    if any(file.suffix.lower() in _folder.SUFFIXES for file in files):
        return _folder.from_files(files, size, channels)
    if path.is_dir():  # a file often lies beside its zipped self
        files = list({file.name.removesuffix(".gz"): file for file in files if _PACKED.fullmatch(file.name)}.values())
    if not files:
        raise CurvganError(
            f"{path} holds no images. Use PNG, JPEG, BMP, GIF, TIFF or WebP, or name an array file itself."
        )
    arrays = [_arrays.read_array(file) for file in files]
    return _arrays.from_array(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), path, size, channels)
