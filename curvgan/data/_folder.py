"""Image files, on disk or in an archive, with one range of values for the whole set."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath

import numpy as np
from PIL import Image

from curvgan._core.errors import CurvganError, warn
from curvgan._core.flags import flag
from curvgan.data._file_labels import labels_of_files
from curvgan.data._images import Images
from curvgan.data._listing import SUFFIXES, Entry, spread
from curvgan.data._pages import Page, PageReader, pages_of
from curvgan.data._ranges import BYTES, DIM, SURVEYED, Guess, Range, obvious, range_of, require_visible, to_bytes

_UNREADABLE = frozenset(".heic .heif .jxl .svg .dng .cr2 .cr3 .nef .arw .psd .exr .dcm".split())  # noqa: SIM905
_SCANNED = 2000  # This many images with more than 8 bits are scanned to find their range.

Decode = Callable[[Page], Image.Image]


def from_files(files: Sequence[Entry], root: PurePath, size: int, channels: int | None, rule: Range | Guess) -> Images:
    """Return the images in these files. ``root`` is the folder or the archive that holds them."""
    if skipped := [entry.path for entry in files if entry.path.suffix.lower() in _UNREADABLE]:
        warn(
            f"{len(skipped)} images such as {skipped[0]} are in a format that is not read. Convert them to PNG or JPEG."
        )
    pages = [page for entry in files if entry.path.suffix.lower() in SUFFIXES for page in pages_of(entry)]
    reader = PageReader()
    decode = partial(reader.read, least_side=4 * size)
    by_depth: dict[str, list[Page]] = {}
    for page in pages:
        by_depth.setdefault(page.depth, []).append(page)
    ranges = {depth: _deep_range(own, decode, root, rule) for depth, own in by_depth.items() if depth != "bytes"}
    brightest = None if {"I", "F"} & set(ranges) else _brightest(pages, decode)
    if brightest is not None:  # The set has only 8-bit values, so no deeper files beside them decide the range.
        of_bytes = rule if not callable(rule) else (0, 1) if brightest == 1 else BYTES
        if of_bytes != BYTES and ("high" in by_depth or min(of_bytes) < 0 or max(of_bytes) > 255):
            raise CurvganError(
                f"{flag('pixel_range')} does not fit the images in {root}, which are read as bytes. Leave it out."
            )
        ranges = dict.fromkeys(by_depth, of_bytes)
    # A set that is dim throughout is reported as such when the run describes its data.
    if rule is obvious and (brightest is None or brightest >= DIM):
        for depth, own in by_depth.items():
            surveyed = (_values(decode(page)) for page in spread(own, SURVEYED))
            require_visible(surveyed, ranges.get(depth, BYTES), root)

    def read(index: int) -> Image.Image:
        page = pages[index]
        picture = decode(pages[index])
        limits = ranges.get(page.depth, BYTES)
        if picture.mode[0] in "IF":  # Pillow would clip these values instead of scaling them.
            return Image.fromarray(to_bytes(_finite_values(picture, page), limits))
        return picture if limits == BYTES else _stretched(picture, limits)

    images = Images(len(pages), read, size, channels or (3 if any(page.is_colour for page in pages) else 1))
    images.found = _described(pages)
    images.brightest = brightest
    images.read_labels = partial(labels_of_files, [page.entry.path for page in pages], files, root)
    shown = [limits for depth, limits in ranges.items() if depth in "IF"] or [ranges[pages[0].depth]]
    images.range = shown[0] if len(shown) == 1 else None
    has_stacks = len(pages) > len({page.entry.path for page in pages})
    images.reading = "pages" * has_stacks + "stretched" * (brightest is not None and shown != [BYTES])
    for index in range(len(pages)) if images.is_cached else ():
        images.pixels(index)
    reader.close()
    return images


def _described(pages: Sequence[Page]) -> str:
    shapes = Counter(page.size for page in pages)
    file_count = len({page.entry.path for page in pages})
    width, height = shapes.most_common(1)[0][0]
    others = len(shapes) - 1
    what = "files" if file_count == len(pages) else f"the pages of {file_count:,} file{'s' * (file_count > 1)},"
    return f"{what} of {width}x{height}" + (f" and {others} other sizes" if others else "")


def _brightest(pages: Sequence[Page], decode: Decode) -> int:
    """Return the greatest byte in a dim set, such as one of masks.

    The scan stops at the first image that is not dim.
    """
    brightest = 0
    for page in pages:
        brightest = max(brightest, int(_values(decode(page)).max()))
        if brightest >= DIM:
            break
    return brightest


def _values(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture) if picture.mode[0] in "IF" else np.asarray(picture.convert("RGBA"))[..., :3]


def _stretched(picture: Image.Image, limits: Range) -> Image.Image:
    values = np.array(picture.convert("RGBA"))
    values[..., :3] = to_bytes(values[..., :3], limits)
    return Image.fromarray(values)


def _finite_values(picture: Image.Image, page: Page) -> np.ndarray:
    values = np.asarray(picture)
    range_of(float(values.min()), float(values.max()), values.dtype, page.entry.path, (0, 1))
    return values


def _deep_range(pages: Sequence[Page], decode: Decode, root: PurePath, rule: Range | Guess) -> Range:
    """Return one range for the whole set. A range for each picture would stretch the dark ones."""
    low = np.inf
    high = -np.inf
    is_colour = pages[0].depth == "high"
    for page in spread(pages, _SCANNED):
        values = _finite_values(decode(page).convert("RGB") if is_colour else decode(page), page)
        low = min(low, float(values.min()))
        high = max(high, float(values.max()))
    if is_colour and high < 64:
        raise CurvganError(
            f"Colour images such as {pages[0].entry.path} have 16 bits and use few, so they would be nearly black. "
            "Stretch them to the whole range, or save them as one .npy array."
        )
    return BYTES if is_colour else range_of(low, high, values.dtype, root, rule)
