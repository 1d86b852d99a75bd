"""Images stored as arrays: NumPy's files, IDX, and CIFAR's binary batches."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from curvgan._errors import CurvganError
from curvgan.data._images import MAX_PIXELS, Images

MAX_UNPACKED_BYTES = 8 << 30
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_USUAL_KEYS = ("images", "x_train", "train_images", "imgs", "x", "data", "arr_0")
_CIFAR_PIXELS = 3 * 32 * 32


def read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r")
        if magic.startswith(b"PK") and path.suffix.lower() == ".npz":
            return _from_archive(path)
        if path.suffix.lower() == ".bin":
            return _from_cifar(path)
        if magic.startswith((b"\x1f\x8b", b"\0\0")):
            return _from_idx(path, zipped=magic[0] != 0)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CurvganError(f"{path} is damaged or cut short ({error}). Fetch or save it again.") from error
    raise CurvganError(
        f"{path} is in no known format. Give a folder of images, or an IDX, .npy, .npz or CIFAR .bin file."
    )


def _require_fitting(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise CurvganError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Save it as .npy, which is streamed."
        )


def _from_archive(path: Path) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    usual = [key for key in sizes if key.lower() in _USUAL_KEYS]
    key = max(usual or sizes, key=sizes.__getitem__)
    _require_fitting(path, sizes[key])
    with np.load(path) as arrays:
        return arrays[key]


def _from_cifar(path: Path) -> np.ndarray:
    for labels in (1, 2):  # CIFAR-10, CIFAR-100
        if path.stat().st_size % (_CIFAR_PIXELS + labels) == 0:
            return np.memmap(path, np.uint8, "r").reshape(-1, _CIFAR_PIXELS + labels)[:, labels:].reshape(-1, 3, 32, 32)
    raise ValueError("its size is no whole number of CIFAR records")


def _from_idx(path: Path, *, zipped: bool) -> np.ndarray:
    with (gzip.open if zipped else open)(path, "rb") as file:
        *zeros, code, rank = file.read(4)
        if any(zeros) or code not in _IDX_TYPES:
            raise CurvganError(f"{path} is not an IDX file. If it is an archive, unpack it first.")
        dtype, shape = np.dtype(_IDX_TYPES[code]), tuple(map(int, np.frombuffer(file.read(4 * rank), ">u4")))
        if not zipped:
            return np.memmap(path, dtype, "r", 4 + 4 * rank, shape)
        _require_fitting(path, math.prod(shape) * dtype.itemsize)
        return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def from_array(array: np.ndarray, name: Path, size: int, channels: int | None) -> Images:
    shape = array.shape
    if array.ndim == 4 and shape[1] <= 4 < shape[3]:
        array = array.transpose(0, 2, 3, 1)
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim != 4 or array.shape[3] > 4 or not array.size or array.dtype.kind not in "buif":
        raise CurvganError(
            f"{name} holds {array.dtype} of shape {shape}, not images. Store numbers as (count, height, width), "
            "with 1 to 4 channels second or last; labels are not needed."
        )
    if math.prod(array.shape[1:3]) > MAX_PIXELS:
        raise CurvganError(f"The images in {name} have more than {MAX_PIXELS:,} pixels. Scale them down.")
    black, white = _range(array, name)

    def read(index: int) -> Image.Image:
        pixels = (
            ((array[index].astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
        )
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    return Images(len(array), read, size, channels or (3 if array.shape[3] >= 3 else 1))


def _range(array: np.ndarray, name: Path) -> tuple[int, int]:
    """The narrowest usual range that holds the values."""
    if array.dtype == np.uint8 and array[:1024].max() > 1:
        return 0, 255
    low, high = float(array.min()), float(array.max())
    for black, white in ((0, 1), (-1, 1), (0, 255), (0, 65535)):
        if black - 0.01 <= low and high <= white + 0.01:
            return black, white
    raise CurvganError(f"{name} has values from {low:g} to {high:g}. Scale them to [0, 1], [-1, 1] or [0, 255].")
