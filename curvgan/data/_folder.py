"""Image files, on disk or in an archive."""

import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from curvgan._errors import CurvganError, warn
from curvgan.data import _labels
from curvgan.data._images import MAX_PIXELS, Images
from curvgan.data._listing import Entry, spread
from curvgan.data._ranges import Guess, Range, range_of, to_bytes

SUFFIXES = frozenset(".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .tga".split())  # noqa: SIM905
_UNREADABLE = frozenset(".heic .heif .jxl .svg .dng .cr2 .cr3 .nef .arw .psd .exr .dcm".split())  # noqa: SIM905
_SCANNED = 2000  # of the images with more than 8 bits, for their range


def from_files(files: Sequence[Entry], name: str, size: int, channels: int | None, rule: Range | Guess) -> Images:
    entries = [entry for entry in files if entry.path.suffix.lower() in SUFFIXES]
    if skipped := [entry.path for entry in files if entry.path.suffix.lower() in _UNREADABLE]:
        warn(
            f"{len(skipped)} images such as {skipped[0]} are in a format that is not read. Convert them to PNG or JPEG."
        )
    colour, shapes, deep = False, Counter[tuple[int, int]](), dict[str, list[Entry]]()
    for entry in entries:  # headers only, so that a huge or foreign file is refused before any decoding
        with _opened(entry) as picture:
            colour |= not picture.mode.startswith(("1", "L", "I", "F"))
            shapes[picture.size] += 1
            if kind := _depth(picture):
                deep.setdefault(kind, []).append(entry)
    ranges = {kind: _range(kind, own, name, rule) for kind, own in deep.items()}
    if not callable(rule) and not {"I", "F"} & set(ranges):
        raise CurvganError(f"--pixel-range is for arrays and for grey images of more than 8 bits, and {name} has none.")

    def read(index: int) -> Image.Image:
        with _opened(entries[index]) as picture:
            picture.draft(None, (4 * size, 4 * size))
            upright = ImageOps.exif_transpose(picture).copy()
        if upright.mode[0] not in "IF":
            return upright
        values = np.asarray(upright)  # Pillow would clip these, not scale them
        range_of(float(values.min()), float(values.max()), values.dtype, entries[index].path, (0, 1))
        return Image.fromarray(to_bytes(values, ranges[upright.mode[0]]))

    images = Images(len(entries), read, size, channels or (3 if colour else 1))
    (width, height), scaled = shapes.most_common(1)[0][0], [ranges[kind] for kind in "IF" if kind in ranges]
    images.found = f"files of {width}x{height}" + (f" and {len(shapes) - 1} other sizes" if len(shapes) > 1 else "")
    images.read_labels = partial(_labels.from_folders, [entry.path for entry in entries], name)
    images.range = scaled[0] if len(scaled) == 1 else None
    for index in range(len(entries)) if images.is_cached else ():
        images.pixels(index)
    return images


def _depth(picture: Image.Image) -> str | None:
    """``I`` or ``F`` for grey integers or floats, ``high`` where Pillow keeps the high byte of 16, or else ``None``."""
    if picture.mode[0] in "IF":
        return picture.mode[0]
    return "high" if any(";16" in str(tile.args) for tile in getattr(picture, "tile", ())) else None


def _range(kind: str, entries: Sequence[Entry], name: str, rule: Range | Guess) -> Range:
    """One for the whole set, or a dark picture would be stretched."""
    low, high = np.inf, -np.inf
    for entry in spread(entries, _SCANNED):
        with _opened(entry) as picture:
            values = np.asarray(picture.convert("RGB") if kind == "high" else picture)
        range_of(float(values.min()), float(values.max()), values.dtype, entry.path, (0, 1))
        low, high = min(low, float(values.min())), max(high, float(values.max()))
    if kind == "high" and high < 64:
        raise CurvganError(
            f"The colour images in {name} have 16 bits and use few of them, so they would be nearly black. Stretch "
            "them to the whole range, or save them as one .npy array."
        )
    return (0, 255) if kind == "high" else range_of(low, high, values.dtype, name, rule)


@contextmanager
def _opened(entry: Entry) -> Iterator[Image.Image]:
    path = entry.path
    too_large = CurvganError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down, or move it away.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, and about sizes that are refused here anyway
            with entry.open() as file, Image.open(file) as picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise too_large
                if picture.mode == "LAB":
                    raise CurvganError(f"{path} is in the LAB colour space, which is not read. Save it as RGB.")
                yield picture
    except Image.DecompressionBombError:
        raise too_large from None
    except PermissionError as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Fix its permissions, or move it away.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = "no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise CurvganError(f"{path} is not a readable image ({cause}). Replace it, or move it away.") from error
