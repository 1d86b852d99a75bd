import errno
import gzip
import io
import os
import pickle
import shutil
import struct
import unicodedata
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import curvgan

Image = pytest.importorskip("PIL.Image")
from curvgan.data import _images  # noqa: E402
from curvgan.data._sources import open_images  # noqa: E402

GREY = (np.arange(3 * 16 * 16).reshape(3, 16, 16) * 7 % 256).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[:, ::-1], 255 - GREY], -1)


def loaded(path, size=16, channels=None):
    images = open_images(path, size, channels)
    return ((images.take(range(len(images))) + 1) * 127.5).round().permute(0, 2, 3, 1).squeeze(-1).numpy()


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR[0])).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("a b/Été 1.PNG", Image.fromarray(COLOUR[0]).save, COLOUR[0]),
        ("new.avif", lambda path: Image.fromarray(GREY[0]).save(path, quality=100), GREY[0]),
        ("grey.bmp", Image.fromarray(GREY[0]).save, GREY[0]),
        ("deep.png", Image.fromarray(GREY[0].astype(np.uint16) * 257).save, GREY[0]),
        ("deep.tif", Image.fromarray((GREY[0].astype(np.uint16) * 257).astype(">u2")).save, GREY[0]),
        ("float.tiff", Image.fromarray(GREY[0].astype(np.float32) / 255).save, GREY[0]),
        ("palette.gif", Image.fromarray(COLOUR[0]).quantize(256).save, COLOUR[0]),
        ("print.tif", Image.fromarray(COLOUR[0]).convert("CMYK").save, COLOUR[0]),
        ("opaque.png", Image.fromarray(COLOUR[0]).convert("RGBA").save, COLOUR[0]),
        ("clear.png", Image.new("RGBA", (16, 16), (9, 9, 9, 0)).save, np.full((16, 16, 3), 255)),
        ("keyed.png", lambda path: Image.new("P", (16, 16)).save(path, transparency=0), np.full((16, 16, 3), 255)),
        ("sideways.png", rotated, COLOUR[0]),
        ("wide.png", Image.fromarray(np.pad(GREY[0], ((0, 0), (5, 5)))).save, GREY[0]),
        ("misnamed.jpg", lambda path: Image.fromarray(GREY[0]).save(path, "PNG"), GREY[0]),
    ],
)
def test_an_image_as_people_save_it_gives_the_clean_pixels(name, save, expected, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    save(tmp_path / name)
    for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt", "__MACOSX/a.png", ".thumbnails/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"\0\5\26\7")
    os.symlink(tmp_path, tmp_path / "loop")
    np.testing.assert_allclose(loaded(tmp_path), [expected], atol=1)


def test_a_mixed_folder_has_one_shape_and_one_order(tmp_path):
    for form in ("NFC", "NFD"):
        (tmp_path / form).mkdir()
        Image.new("L", (40, 9), 10).save(tmp_path / form / "f.jpg")
        Image.new("RGB", (7, 30), (200, 0, 0)).save(tmp_path / form / unicodedata.normalize(form, "é.png"))
        assert loaded(tmp_path / form)[:, 0, 0].tolist() == [[10, 10, 10], [200, 0, 0]]


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("train-images-idx3-ubyte", lambda path: path.write_bytes(idx(GREY)), GREY),
        ("images.GZ", lambda path: path.write_bytes(gzip.compress(idx(GREY))), GREY),
        ("last.npy", lambda path: np.save(path, COLOUR), COLOUR),
        ("first.npy", lambda path: np.save(path, COLOUR.transpose(0, 3, 1, 2) / 127.5 - 1), COLOUR),
        ("unit.npy", lambda path: np.save(path, np.asfortranarray(GREY / 255)), GREY),
        ("long.npy", lambda path: np.save(path, GREY.astype(np.int64)[:, None]), GREY),
        ("mask.npy", lambda path: np.save(path, (GREY > 99).astype(np.uint8)), 255 * (GREY > 99)),
        ("over.npy", lambda path: np.save(path, np.where(GREY == 255, 1.02, GREY / 255)), GREY),
        ("under.npy", lambda path: np.save(path, np.where(GREY == 0, -0.02, GREY / 255)), GREY),
        ("twelve.npy", lambda path: np.save(path, (GREY * (4095 / 255)).round().astype(np.uint16)), GREY),
        ("single.npy", lambda path: np.save(path, COLOUR[0]), COLOUR[:1]),
        ("masked.npz", lambda path: np.savez(path, mask=GREY.astype(np.int64) // 99, image=GREY), GREY),
        ("parts.npz", lambda path: np.savez(path, test=COLOUR, train=GREY), GREY),
        ("keras.npz", lambda path: np.savez(path, y_train=[1, 2, 3], x_test=COLOUR, x_train=GREY), GREY),
        ("named.npz", lambda path: np.savez_compressed(path, kinds=[1, 2, 3], faces=COLOUR), COLOUR),
    ],
)
def test_arrays_give_the_same_pixels(name, save, expected, tmp_path):
    save(tmp_path / name)
    np.testing.assert_array_equal(loaded(tmp_path / name), expected)


@pytest.mark.parametrize(("names", "labels"), [(["data_batch_1.bin", "data_batch_2.bin"], 1), (["train.bin"], 2)])
def test_a_cifar_folder_gives_its_training_images(names, labels, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    for name in (*names, "test_batch.bin"):
        (tmp_path / name).write_bytes(b"".join(bytes(labels) + image.tobytes() for image in pixels))
    (tmp_path / "preview.png").write_bytes(png(GREY[0]))
    np.testing.assert_array_equal(loaded(tmp_path, 32), np.tile(pixels.transpose(0, 2, 3, 1), (len(names), 1, 1, 1)))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def huge_png(side):
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


def deep_colour_png(value):
    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), zlib.compress(struct.pack(">B3H", 0, *[value] * 3))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", row) + chunk(b"IEND", b"")


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def folder(path, **files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_what_its_folder_gives(kind, tmp_path):
    files = {f"0000{n}/img{n}.png": png(pixels) for n, pixels in enumerate(COLOUR)}
    folder(tmp_path / "set", **files, **{"dataset.json": b"{}", "__MACOSX/._a.png": b"x"})
    archive = shutil.make_archive(tmp_path / "packed" / "set", kind, tmp_path / "set")
    for path in (archive, tmp_path / "packed"):
        np.testing.assert_array_equal(loaded(path), COLOUR)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.int32, 255), (np.int32, 65535), (np.float32, 255)])
def test_deep_files_share_one_range(dtype, white, tmp_path):
    pictures = np.stack([GREY[0], GREY[0] // 255])  # a dark one must not be stretched
    for number, pixels in enumerate(pictures):
        Image.fromarray((pixels * (white / 255)).round().astype(dtype)).save(tmp_path / f"{number}.tif")
    np.testing.assert_array_equal(loaded(tmp_path), pictures)


@pytest.mark.parametrize(
    ("name", "pictures"),
    [("stack.tif", GREY), ("deep.tif", GREY.astype(np.uint16) * 257), ("film.png", COLOUR), ("film.gif", GREY)],
)
@pytest.mark.parametrize("cache", [0, 1 << 20])
def test_each_page_of_a_file_is_an_image(name, pictures, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(_images, "CACHE_BYTES", cache)
    first, *others = (Image.fromarray(np.roll(picture, n, 0)) for n, picture in enumerate(pictures))
    first.save(tmp_path / name, save_all=True, append_images=others)
    expected = np.stack([np.roll(picture, n, 0) for n, picture in enumerate(COLOUR if pictures is COLOUR else GREY)])
    for path in (tmp_path, tmp_path / name):
        images = open_images(path, 16, 3 if pictures is COLOUR else 1)
        np.testing.assert_array_equal([images.pixels(n).squeeze() for n in (2, 0, 1)], expected[[2, 0, 1]])
        assert len(images) == 3


def test_previews_are_no_pages(tmp_path):
    picture = Image.fromarray(COLOUR[0])
    picture.save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[picture])
    thumbnail = picture.reduce(2)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    picture.save(tmp_path / "scan.tif", save_all=True, append_images=[thumbnail])
    assert len(loaded(tmp_path)) == 2


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_masks_of_zeros_and_ones_are_black_and_white(mode, tmp_path):
    masks = np.stack([GREY[0] * 0, GREY[0] > 99]).astype(np.uint8)
    for number, mask in enumerate(masks):
        Image.fromarray(mask).convert(mode).save(tmp_path / f"{number}.png")
    np.testing.assert_array_equal(loaded(tmp_path, channels=1), 255 * masks)


def test_a_dark_picture_among_others_is_no_mask_and_a_map_of_classes_takes_a_range(tmp_path):
    pictures = np.stack([GREY[0] // 200, GREY[0] // 50])
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    np.testing.assert_array_equal(loaded(tmp_path), pictures)
    np.testing.assert_array_equal(open_images(tmp_path, 16, None, (0, 5)).pixels(1)[..., 0], 51 * pictures[1])
    with pytest.raises(curvgan.CurvganError, match="read as bytes"):
        open_images(tmp_path, 16, None, (0, 4095))


@pytest.mark.parametrize("count", [2, 4])
def test_the_last_channel_of_an_array_is_alpha_only_if_said(count, tmp_path):
    bands = np.concatenate([COLOUR[..., : count - 1], np.zeros_like(COLOUR[..., :1])], 3)
    np.save(path := tmp_path / "bands.npy", bands)
    np.testing.assert_array_equal(loaded(path), bands)
    smaller = Image.fromarray(bands[0, ..., 0]).resize((8, 8), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(loaded(path, 8)[0, ..., 0], smaller)
    assert (open_images(path, 16, None, has_alpha=True).pixels(0) == 255).all()
    with pytest.raises(curvgan.CurvganError, match="--alpha-channel"):
        loaded(path, channels=3)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_an_array_that_does_not_fit_in_memory_is_not_called_damaged(error, tmp_path, monkeypatch):
    np.save(tmp_path / "large.npy", GREY)
    monkeypatch.setattr(np, "load", Mock(side_effect=error))
    with pytest.raises(curvgan.CurvganError, match=r"large\.npy does not fit in the memory"):
        loaded(tmp_path / "large.npy")


def test_a_range_and_a_key_can_be_named(tmp_path):
    np.savez(tmp_path / "a.npz", day=GREY, night=(GREY - 128.0) / 64)
    images = open_images(f"{tmp_path}/a.npz:night", 16, None, (-2, 127 / 64))
    np.testing.assert_array_equal(images.pixels(1)[..., 0], GREY[1])
    assert images.source.endswith("a.npz, key 'night'")


def cut_short(path):
    Image.fromarray(COLOUR[0]).save(path)
    path.write_bytes(path.read_bytes()[:-60])


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("cut.png", cut_short, "not a readable image"),
        ("empty.jpg", lambda path: path.touch(), "not a readable image"),
        ("large.png", lambda path: path.write_bytes(huge_png(9_500)), "more than 80,000,000 pixels"),
        ("vast.png", lambda path: path.write_bytes(huge_png(90_000)), "more than 80,000,000 pixels"),
        ("cut.gz", lambda path: path.write_bytes(gzip.compress(idx(GREY))[:-30]), "cut short"),
        ("cut-ubyte", lambda path: path.write_bytes(idx(GREY)[:-30]), "cut short"),
        ("bomb.gz", lambda path: path.write_bytes(gzip.compress(b"\0\0\x08\x03" + b"\x7f" * 12)), "more than 8 GiB"),
        ("labels-ubyte", lambda path: path.write_bytes(idx(GREY[0, 0])), "not images"),
        ("odd.bin", lambda path: path.write_bytes(bytes(100)), "CIFAR records"),
        ("scores.npy", lambda path: np.save(path, GREY - 100.0), "values from -100"),
        ("holes.npy", lambda path: np.save(path, GREY * np.nan), "NaN or infinite"),
        ("standardised.npy", lambda path: np.save(path, (GREY - 128.0) / 70), "--pixel-range -1.8"),
        ("sixteenths.npy", lambda path: np.save(path, GREY / 16), "no usual range"),
        ("ragged.npy", lambda path: np.save(path, np.array([GREY[0], GREY[0, :3]], dtype=object)), "Python objects"),
        ("ragged.npz", lambda path: np.savez(path, x=np.array([GREY[0], GREY[0, :3]], dtype=object)), "Python objects"),
        ("two.npz", lambda path: np.savez(path, day=GREY, night=GREY), r"\['day', 'night'\].*:KEY"),
        ("lab.tif", Image.new("LAB", (4, 4)).save, "LAB colour space.*RGB"),
        ("holes.tif", Image.fromarray(GREY[0] * np.float32("nan")).save, "NaN or infinite"),
        ("dark.png", lambda path: path.write_bytes(deep_colour_png(4095)), "nearly black"),
        ("data_batch_1", lambda path: path.write_bytes(pickle.dumps({}, 2)), "binary version"),
        ("pickled", lambda path: folder(path, data_batch_1=pickle.dumps({}, 2)), "binary version"),
        ("cut.zip", lambda path: path.write_bytes(b"PK\3\4 half"), "not a readable archive"),
        ("both", lambda path: folder(path, **{f"{n}/raw/train-images-idx3-ubyte": idx(GREY) for n in "AB"}), "several"),
        ("preview", lambda path: folder(path, **{"a.png": png(GREY[0]), "b.npy": bytes(9999)}), "may be the data"),
        ("linked", lambda path: (folder(path, **{"a.png": png(GREY[0])}), (path / "b").symlink_to("c")), "missing"),
        ("table.csv", lambda path: path.write_text("a,b"), "no known format"),
        ("hollow", lambda path: path.mkdir(), "holds no images"),
        ("missing", lambda path: None, "no file or folder"),
    ],
)
def test_a_bad_file_is_named(name, save, message, tmp_path):
    save(tmp_path / name)
    with pytest.raises(curvgan.CurvganError, match=message) as caught:
        open_images(tmp_path / name, 16, None)
    assert name in str(caught.value)


def test_a_large_folder_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(_images, "CACHE_BYTES", 100)
    Image.new("L", (16, 16), 0).save(tmp_path / "a.png")
    images = open_images(tmp_path, 16, None)
    first = images.take([0])
    Image.new("L", (16, 16), 255).save(tmp_path / "a.png")
    assert (first.max(), images.take([0]).min()) == (-1, 1)


@pytest.mark.parametrize(("name", "modes", "deviation"), [("ring", 8, 0.01), ("grid", 25, 0.02)])
def test_mixtures(name, modes, deviation):
    distances, nearest = torch.cdist(curvgan.data.mixture(name, 5000), curvgan.data.mixture_modes(name)).min(1)
    assert len(nearest.unique()) == modes
    assert (distances.square().mean() / 2).sqrt() == pytest.approx(deviation, rel=0.05)


def tiff(planes, *, photometric=1, deflate=False):
    """A TIFF file with a strip for each plane, in the array's own byte order."""
    order = ">" if planes.dtype.byteorder == ">" else "<"
    strips = [(zlib.compress if deflate else bytes)(plane.tobytes()).ljust(2048, b"\0") for plane in planes]
    count = len(strips)
    tags = {256: [16], 257: [16], 258: [8 * planes.itemsize] * count, 259: [8 if deflate else 1], 262: [photometric]}
    tags |= {273: [8 + 2048 * n for n in range(count)], 277: [count], 278: [16], 279: [2048] * count}
    tags |= {284: [1 + (count > 1)], 339: ["uif".index(planes.dtype.kind) + 1] * count}
    lists = b"".join(struct.pack(f"{order}{len(own)}H", *own).ljust(8, b"\0") for own in tags.values())
    start = 8 + 2048 * count
    directory = struct.pack(f"{order}H", len(tags))
    for place, (tag, own) in enumerate(tags.items()):
        value = struct.pack(f"{order}I", start + 8 * place) if len(own) > 2 else lists[8 * place : 8 * place + 4]
        directory += struct.pack(f"{order}HHI", tag, 3, len(own)) + value
    head = {">": b"MM", "<": b"II"}[order] + struct.pack(f"{order}HI", 42, start + len(lists))
    return head + b"".join(strips) + lists + directory + bytes(4)


DEEP = GREY[:1].astype("u2") * 257


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(65535 - DEEP, photometric=0), "zero for white"),
        (tiff(GREY.astype("u2") * 257, photometric=2), "separate planes"),
        (tiff(GREY[:1].view("i1")), "signed bytes"),
        (tiff(DEEP.astype("u4") << 16), "32 bits"),
        (tiff(GREY[:1].astype(">i2"), deflate=True), "big-endian"),
        (tiff(GREY[:1].astype(">f4"), deflate=True), "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_that_pillow_would_misread_is_refused_by_its_tags(content, cause, tmp_path):
    (tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(curvgan.CurvganError, match=cause):
        loaded(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        tiff(255 - GREY[:1], photometric=0),
        tiff(DEEP.astype(">u2"), deflate=True),
        tiff(GREY[:1].astype(">i2")),
        tiff(GREY[:1].astype("<i2"), deflate=True),
    ],
    ids=range(4),
)
def test_its_neighbours_are_read(content, tmp_path):
    (tmp_path / "a.tif").write_bytes(content)
    assert np.array_equal(loaded(tmp_path), GREY[:1])


def test_a_transparent_grey_of_16_bits_is_refused(tmp_path):
    Image.fromarray(DEEP[0]).save(tmp_path / "a.png", transparency=0)
    with pytest.raises(curvgan.CurvganError, match="transparent colour"):
        loaded(tmp_path)


def with_a_hot_pixel(images, which):
    images = images.astype("u2") * 16
    images[which, 0, 0] = 65535
    return images


MANY = np.tile(GREY, (7, 1, 1))
BLACKENED = {
    "one mask of 255 among those of 1": np.concatenate([MANY > 99, 255 * (GREY[:1] > 99)]).astype("u1"),
    "one mask of 1 among those of 255": np.concatenate([255 * (MANY > 99), GREY[:1] > 99]).astype("u1"),
    "floats up to 1 and up to 255": np.concatenate([MANY / 255, MANY]).astype("f4"),
    "a hot pixel": with_a_hot_pixel(MANY, 3),
    "a hot pixel in every image": with_a_hot_pixel(MANY, slice(None)),
}


@pytest.mark.parametrize("name", BLACKENED)
@pytest.mark.parametrize("path", ["images.npy", "folder"])
def test_a_range_that_would_leave_images_black_is_not_guessed(name, path, tmp_path):
    np.save(tmp_path / "images.npy", BLACKENED[name])
    (tmp_path / "folder").mkdir()
    for number, image in enumerate(BLACKENED[name]):
        Image.fromarray(image).save(tmp_path / "folder" / f"{number:02}.tif")
    with pytest.raises(curvgan.CurvganError, match="--pixel-range"):
        loaded(tmp_path / path)
    assert len(open_images(tmp_path / path, 16, None, (0, 255))) == len(BLACKENED[name])


@pytest.mark.parametrize("shape", [(16, 16, 40), (24, 16, 500)])
def test_an_array_whose_count_may_be_last_is_refused_until_it_has_a_channel_axis(shape, tmp_path):
    array = np.random.default_rng(0).integers(256, size=shape, dtype="u1")
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(curvgan.CurvganError, match="MATLAB"):
        loaded(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", np.moveaxis(array, -1, 0)[..., None])
    assert len(loaded(tmp_path / "a.npy")) == shape[2]
