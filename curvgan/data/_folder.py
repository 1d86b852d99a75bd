"""Image files in a folder and its subfolders."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps

from curvgan._errors import CurvganError, warn
from curvgan.data._images import MAX_PIXELS, Images

SUFFIXES = frozenset(".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .tga".split())  # noqa: SIM905
_UNREADABLE = frozenset(".heic .heif .jxl .svg .dng .cr2 .cr3 .nef .arw .psd .exr .dcm".split())  # noqa: SIM905
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def list_files(folder: Path) -> list[Path]:
    """Without hidden ones, in an order that is the same on every system."""
    found, seen = [], set()

    def refuse(error: OSError) -> None:
        raise CurvganError(f"Cannot list {error.filename}: {error.strerror}. Fix its permissions, or move it away.")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        repeated = os.path.realpath(root) in seen  # a link may lead back up
        seen.add(os.path.realpath(root))
        folders[:] = [] if repeated else sorted(name for name in folders if not name.startswith(_HOUSEKEEPING))
        found += [] if repeated else [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path.as_posix()).casefold())


def from_files(files: list[Path], size: int, channels: int | None) -> Images:
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if skipped := [path for path in files if path.suffix.lower() in _UNREADABLE]:
        warn(
            f"{len(skipped)} images such as {skipped[0]} are in a format that is not read. Convert them to PNG or JPEG."
        )
    colour = False
    for path in paths:  # headers only, so that a huge or foreign file is refused before any decoding
        with _opened(path) as picture:
            colour |= not picture.mode.startswith(("1", "L", "I", "F"))

    def read(index: int) -> Image.Image:
        with _opened(paths[index]) as picture:
            picture.draft(None, (4 * size, 4 * size))
            return ImageOps.exif_transpose(picture).copy()

    images = Images(len(paths), read, size, channels or (3 if colour else 1))
    for index in range(len(paths)) if images.is_cached else ():
        images.pixels(index)
    return images


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = CurvganError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down, or move it away.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, and about sizes that are refused here anyway
            with Image.open(path) as picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise too_large
                yield picture
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise CurvganError(f"{path} is not a readable image ({error}). Replace it, or move it away.") from error
