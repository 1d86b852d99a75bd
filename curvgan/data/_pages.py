"""Opens image files. Each page of a stack, and each frame of an animation, is a picture of its own."""

import warnings
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import NamedTuple

from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin

from curvgan._core.errors import CurvganError
from curvgan.data._images import MAX_PIXELS
from curvgan.data._listing import Entry

_MOST_OPEN = 32
_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101  # This is a TIFF tag, and these are its bits that mark a page as a thumbnail or a mask.
_CONVERT = "Save it as a PNG file of 8 bits, or load it with a library such as tifffile and save a .npy array."


class Page(NamedTuple):
    """What a file's header says of one picture.

    Attributes:
        number: Its place in the file, or ``None`` if the file holds no other.
        depth: ``I`` or ``F`` for grey integers or floats, ``high`` for 16 bits of colour, or else ``bytes``.
    """

    entry: Entry
    number: int | None
    size: tuple[int, int]
    is_colour: bool
    depth: str


def pages_of(entry: Entry) -> list[Page]:
    """List a file's pictures from its headers, so that a huge or unknown file is refused before it is decoded."""
    pages = []
    with _explained(entry.path), entry.open() as file, Image.open(file) as picture:
        # The further frames of a camera's JPEG are previews and depth maps.
        count = 1 if picture.format == "MPO" else getattr(picture, "n_frames", 1)
        for number in range(count):
            if number:
                picture.seek(number)
                if getattr(picture, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                    continue
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if picture.mode == "LAB":
                raise CurvganError(f"{entry.path} is in the LAB colour space, which is not read. Save it as RGB.")
            if (misread := _misread_feature(picture)) is not None:
                raise CurvganError(f"{entry.path} has {misread}, which is not read. {_CONVERT}")
            is_colour = not picture.mode.startswith(("1", "L", "I", "F"))
            pages.append(Page(entry, number if count > 1 else None, picture.size, is_colour, _depth(picture)))
    return pages


def _misread_feature(picture: Image.Image) -> str | None:
    """Name what a header announces that Pillow would open, but decode to other pixels than the file holds."""
    if isinstance(picture, PngImagePlugin.PngImageFile) and "transparency" in picture.info:
        is_scaled = picture.tile[0].args in ("L;2", "L;4", "I;16B", "RGB;16B")
        return "a transparent colour at 2, 4 or 16 bits" if is_scaled else None
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return None
    tags = picture.tag_v2
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    is_unsigned = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
    has_planes = (
        tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1
    )
    is_compressed = tags.get(TiffImagePlugin.COMPRESSION, 1) != 1
    features = {
        "signed bytes": bits <= 8 and not is_unsigned,
        "unsigned values of 32 bits": bits == 32 and is_unsigned,
        f"{bits} bits with zero for white": bits > 8 and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0,
        f"{bits} bits in separate planes": bits > 8 and has_planes,
        "grey and transparency in separate planes": picture.mode == "LA" and has_planes,
        "compressed big-endian values with a sign": tags.prefix == b"MM" and is_compressed and not is_unsigned,
    }
    return next((name for name, is_present in features.items() if is_present), None)


def _depth(picture: Image.Image) -> str:
    """Return a picture's kind of depth. Pillow keeps only the high byte of 16-bit colour."""
    if picture.mode[0] in "IF":
        return picture.mode[0]
    return "high" if any(";16" in str(tile.args) for tile in getattr(picture, "tile", ())) else "bytes"


class PageReader:
    """Reads pages. It keeps a few multi-page files open, since finding a page in a newly opened file means passing all
    earlier pages.
    """

    def __init__(self) -> None:
        self._stacks: dict[PurePath, Image.Image] = {}
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)

    def read(self, page: Page, least_side: int) -> Image.Image:
        """Read a page and turn it upright.

        A large JPEG is decoded at a reduced size, with sides of at least ``least_side``.
        """
        with _explained(page.entry.path), ExitStack() as files:
            if page.number is None:
                picture = _open(page.entry, files)
                picture.draft(None, (least_side, least_side))
            else:
                picture = self._stack(page.entry)
                picture.seek(page.number)
            return ImageOps.exif_transpose(picture).copy()

    def _stack(self, entry: Entry) -> Image.Image:
        if entry.path not in self._stacks:
            if len(self._stacks) == _MOST_OPEN:
                self.close()
            self._stacks[entry.path] = _open(entry, self._files)
        return self._stacks[entry.path]

    def close(self) -> None:
        self._stacks.clear()
        self._files.close()


def _open(entry: Entry, files: ExitStack) -> Image.Image:
    return files.enter_context(Image.open(files.enter_context(entry.open())))


@contextmanager
def _explained(path: PurePath) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Pillow warns about odd metadata, and about sizes that are refused here anyway.
            warnings.simplefilter("ignore")
            yield
    except Image.DecompressionBombError:
        raise CurvganError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down, or move it away.") from None
    except PermissionError as error:
        raise CurvganError(f"Cannot read {path}: {error.strerror}. Fix its permissions, or move it away.") from error
    except (
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = "no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise CurvganError(f"{path} is not a readable image ({cause}). Replace it, or move it away.") from error
