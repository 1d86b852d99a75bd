"""Images stored as arrays: NumPy's files, IDX, and CIFAR's binary batches."""

import errno
import gzip
import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from curvgan._core.errors import CurvganError, is_out_of_memory
from curvgan._core.flags import flag
from curvgan.data._images import MAX_PIXELS, Images
from curvgan.data._listing import require_fitting, spread
from curvgan.data._ranges import BYTES, DIM, SURVEYED, Guess, Range, obvious, range_of, require_visible, to_bytes

CIFAR_PICKLES = (
    "is from CIFAR's Python version, whose pickles are not read, since they can run code. Fetch the binary version."
)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CIFAR_PIXELS = 3 * 32 * 32
_NOT_ENOUGH_MEMORY = 8  # This is the error code on Windows.
# Each pattern narrows an archive's keys down, unless it would leave none.
_KEY_PREFERENCES = (
    r"^(?!.*(mask|label|target|seg|depth|annot)|y($|_)|.*_y$)",
    r"^(?!.*(test|val))",
    r"train",
    r"im(age|g)|^x($|_)|_x$|^data$",
)


def read_array(path: Path, key: str | None = None) -> tuple[np.ndarray, str | None]:
    """The array, and for an ``.npz`` file its key."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r"), None
        if magic.startswith(b"PK"):
            return _from_archive(path, key)
        if path.suffix.lower() == ".bin":
            return cifar_records(path)[:, -CIFAR_PIXELS:].reshape(-1, 3, 32, 32), None
        if magic.startswith((b"\x1f\x8b", b"\0\0")):
            return _from_idx(path, zipped=magic[0] != 0), None
    except PermissionError as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Fix its permissions.") from error
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        # Windows says "not enough memory" of a mapping that is longer than its file.
        is_cut_short = getattr(error, "winerror", None) == _NOT_ENOUGH_MEMORY
        if is_out_of_memory(error) and not is_cut_short:
            raise CurvganError(
                f"{path} does not fit in the memory that this process may use. Raise that limit, or store the images "
                "as files in a folder or a zip archive, which are read one by one."
            ) from error
        # A bad offset gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL) and not is_cut_short:
            raise CurvganError(f"Cannot read {path}: {error.strerror}. Check its disk, or copy it.") from error
        if "object" in str(error).lower():
            raise CurvganError(
                f"{path} holds Python objects, such as images of several sizes, and those are not read. Save one "
                "array of numbers, or a folder of image files."
            ) from error
        raise CurvganError(f"{path} is damaged or cut short ({error}). Fetch or save it again.") from error
    if magic.startswith(b"\x80") and re.fullmatch(r"(data|test)_batch(_\d)?|train|test", path.name):
        raise CurvganError(f"{path} {CIFAR_PICKLES}")
    raise CurvganError(
        f"{path} is in no known format. Give a folder or archive of images, or an IDX, .npy, .npz or CIFAR .bin file."
    )


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in an ``.npz`` file, reading only their headers."""
    shapes = {}
    formats = np.lib.format
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as file:
                first = formats.read_magic(file) == (1, 0)
                shapes[name[:-4]] = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(file)[0]
    return shapes


def _from_archive(path: Path, key: str | None) -> tuple[np.ndarray, str]:
    shapes = shapes_in(path)
    with zipfile.ZipFile(path) as archive:
        sizes = {name: archive.getinfo(f"{name}.npy").file_size for name in shapes}
    keys = [name for name in sizes if len(shapes[name]) in (3, 4)] or sorted(sizes, key=sizes.__getitem__)[-1:]
    for pattern in _KEY_PREFERENCES:
        keys = [name for name in keys if re.search(pattern, name.lower())] or keys
    if key is None and len(keys) == 1:
        key = keys[0]
    if key not in sizes:
        raise CurvganError(f"{path} holds the arrays {list(sizes)}. Name the images among them, as in {path.name}:KEY.")
    require_fitting(path, sizes[key])
    with np.load(path) as arrays:
        return arrays[key], key


def cifar_records(path: Path) -> np.ndarray:
    for labels in (1, 2):  # CIFAR-10 has one label byte, and CIFAR-100 has two.
        if path.stat().st_size % (CIFAR_PIXELS + labels) == 0:
            return np.memmap(path, np.uint8, "r").reshape(-1, CIFAR_PIXELS + labels)
    raise ValueError("its size is no whole number of CIFAR records")


def _from_idx(path: Path, *, zipped: bool) -> np.ndarray:
    with (gzip.open if zipped else open)(path, "rb") as file:
        *zeros, code, rank = file.read(4)
        if any(zeros) or code not in _IDX_TYPES:
            raise CurvganError(f"{path} is not an IDX file. If it is an archive, unpack it first.")
        dtype = np.dtype(_IDX_TYPES[code])
        shape = tuple(map(int, np.frombuffer(file.read(4 * rank), ">u4")))
        if not zipped:
            return np.memmap(path, dtype, "r", 4 + 4 * rank, shape)
        require_fitting(path, math.prod(shape) * dtype.itemsize)
        return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def from_array(
    array: np.ndarray, name: str, size: int, channels: int | None, rule: Range | Guess, has_alpha: bool
) -> Images:
    """Return the images in an array. An array with two or four channels keeps them all, unless ``has_alpha`` is set."""
    shape = array.shape
    if array.ndim == 3 and shape[2] > 4 and (shape[0] == shape[1] != shape[2] or shape[2] > 2 * max(shape[:2])):
        raise CurvganError(
            f"{name} has the shape {shape}, which may be {shape[2]} images of {shape[0]}x{shape[1]}, as MATLAB saves "
            "them. If so, save np.moveaxis(array, -1, 0)[..., None]. If the count is first, save array[..., None]."
        )
    # No image is at most four pixels wide and taller than that, so such an array is a single image with channels.
    if array.ndim == 3:
        array = array[None] if shape[2] <= 4 < shape[1] else array[..., None]
    elif array.ndim == 4 and shape[1] <= 4 < shape[3]:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] > 4 or not array.size or array.dtype.kind not in "buif":
        raise CurvganError(
            f"{name} holds {array.dtype} of shape {shape}, not images. Store numbers as (count, height, width), "
            "with the count first, and 1 to 4 channels second or last; labels are not needed."
        )
    if math.prod(array.shape[1:3]) > MAX_PIXELS:
        raise CurvganError(f"The images in {name} have more than {MAX_PIXELS:,} pixels. Scale them down.")
    # If the first bytes are already too bright for a mask, the rest need not be scanned.
    seen = array[:1024] if array.dtype == np.uint8 and array[:1024].max() >= DIM else array
    low = float(seen.min())
    high = float(seen.max())
    limits = range_of(low, high, array.dtype, name, rule)
    if rule is obvious and (limits != BYTES or high >= DIM):
        require_visible((array[index] for index in spread(range(len(array)), SURVEYED)), limits, name)

    count = array.shape[3]
    keeps_all = count in (2, 4) and not has_alpha
    if keeps_all and channels not in (None, count):
        raise CurvganError(
            f"{name} has {count} channels, and the model takes {channels}. If the last is transparency, add "
            f"{flag('alpha_channel')}. Else train on all of them, with {flag('channels')} {count} and a model that "
            "allows it."
        )

    def read(index: int) -> Image.Image | np.ndarray:
        pixels = to_bytes(array[index], limits)
        return pixels if keeps_all else Image.fromarray(pixels[..., 0] if count == 1 else pixels)

    images = Images(len(array), read, size, count if keeps_all else channels or (3 if count >= 3 else 1))
    images.brightest = high
    images.reading = "channels" * keeps_all
    images.found = f"{array.dtype} of shape {shape}, with values from {low:g} to {high:g}"
    images.range = limits
    return images
