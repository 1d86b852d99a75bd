"""The classes of image files, from folders, from StyleGAN's listing and from tables."""

import json
import shutil
from pathlib import Path

import pytest

import curvgan

Image = pytest.importorskip("PIL.Image")
from curvgan.data._sources import open_images  # noqa: E402


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names):
    """Each image's grey tells its place among the names."""
    for number, name in enumerate(names):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 100 + number).save(Path("set", name))


def classes(path="set", chosen=None):
    """In the order in which the images were saved."""
    images = open_images(path, 4, None)
    labels = images.read_labels(chosen)
    by_grey = {images.pixels(n).max(): labels.names[number] for n, number in enumerate(labels.numbers)}
    return [by_grey[grey] for grey in sorted(by_grey)]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("dog/day dog/night cat/day cat/night", "dog dog cat cat"),
        ("train/dog/day train/cat val/dog", "dog cat dog"),
        ("pets/seg_train/seg_train/dog pets/seg_train/seg_train/cat pets/seg_test/seg_test/cat", "dog cat cat"),
        ("dog/train dog/val cat/train", "dog dog cat"),
        ("train bus", "train bus"),
        ("e\u0301 \xe9 f", "\xe9 \xe9 f"),
    ],
)
def test_the_classes_are_the_folders_under_the_root(folders, expected):
    save(*(f"{folder}/{number}.png" for number, folder in enumerate(folders.split())))
    assert classes() == classes(shutil.make_archive("packed", "zip", ".", "set")) == expected.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cat/a.png dog/a.png cover.png", r"cover\.png lies in no class"),
        ("train/cat/a.png train/dog/a.png test/b.png", r"b\.png lies in no class"),
        ("train/a.png val/a.png", "no folders for them"),
        ("train/cat/a.png train/dog/a.png extra/a.png", "looks like a split"),
        ("train/cat/a.png train/dog/a.png test/unknown/a.png", "has the folder 'unknown'"),
    ],
)
def test_ambiguous_folders_are_refused(names, message):
    save(*names.split())
    with pytest.raises(curvgan.CurvganError, match=message):
        classes()


SHARDS = "00000/img00000000.png", "00000/img00000001.png", "00001/img00001000.png"


@pytest.mark.parametrize("kind", [None, "zip", "gztar"])
@pytest.mark.parametrize(
    ("labels", "expected"), [([10, 6, 6.0], ["10", "6", "6"]), ([[0, 1], [1, 0], [1, 0]], ["1", "0", "0"])]
)
def test_stylegans_listing_goes_before_its_folders(labels, expected, kind):
    save(*SHARDS)
    Path("set/dataset.json").write_text(json.dumps({"labels": list(zip(SHARDS, labels, strict=True))[::-1]}))
    assert classes(shutil.make_archive("packed", kind, "set") if kind else "set") == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "have no labels"),
        ([[0.5, 1.5]] * 3, "continuous"),
        ([0.5, 1, 2], "continuous"),
        ([[1, 1]] * 3, "not one class for each"),
        ([[0, 1], 1, 0], "several forms"),
        ([0, 1], r"no label for .*img00001000\.png"),
    ],
)
def test_a_listing_without_a_class_for_each_image_is_refused(labels, message):
    save(*SHARDS)
    Path("set/dataset.json").write_text(json.dumps({"labels": labels and list(zip(SHARDS, labels, strict=False))}))
    with pytest.raises(curvgan.CurvganError, match=message):
        classes()


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n0.png,7\n1.png,1\n2.png,7\n",
        "2.png,7\n1.png,1\n0.png,7",
        "\ufeffsep=;\r\nMy photos;\r\n\r\nClass ; File\r\n7,0;0.PNG\r\n;\r\n1,0; 1.png \r\n7,0;2.png\r\nTotal;3\r\n",
        ',image,label\n0,"C:\\data\\a\\2.png",7\n1,./a/1.png,1\n2,a/0.png,7\n',
        "id\twidth\ttarget\n9\t4\t3\n2\t4\t7\n1\t4\t01\n0\t4\t7\n",
        "0.png,7\n1.png,1\n2.png,7\n2.png,7\nabsent.png,9\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_classes(text):
    save("a/0.png", "a/1.png", "a/2.png")
    Path("set/notes.csv").write_text("camera,year\nmine,1999")
    Path("set/train.csv").write_bytes(text.encode())
    assert classes() == ["7", "1", "7"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,label\na.png,cat\nb.png,\n", r"no label for .*b\.png"),
        (b"file,label\na.png,cat\nb.png,N/A\n", r"no label for .*b\.png"),
        (b"file,label\na.png,cat\nb.png,Cat\n", "Spell each class one way"),
        (b"file,label\na.png,cat\nb.png,cat.\n", "Spell each class one way"),
        (b"file,label\na.png,cat\nb.png,dog\nb.png,cat\n", "two labels"),
        (b"file,label\na.png,cat\nb.png,dog, large\n", "more cells than the header"),
        (b"file;label\na.png;0,5\nb.png;1\n", "continuous"),
        (b"file,age,hair\na.png,old,red\nb.png,young,red\n", r"Name one of 'file', 'age', 'hair'"),
        (b"file,label\nc.png,cat\n", "has the names of the images"),
        ("file,label\na.png,\xe9\nb.png,f".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_table_without_one_class_for_each_image_is_refused(content, message):
    save("a.png", "b.png")
    Path("set/labels.csv").write_bytes(content)
    with pytest.raises(curvgan.CurvganError, match=message):
        classes()


def test_the_source_can_be_named_where_there_are_two():
    save("cat/a.png", "dog/a.png")
    Path("set/metadata.csv").write_text("file_name,age,hair\ncat/a.png,old,red\ndog/a.png,young,grey\n")
    with pytest.raises(curvgan.CurvganError, match="Say which gives the classes"):
        classes()
    assert (classes(chosen="folders"), classes(chosen="set/metadata.csv:Hair")) == (["cat", "dog"], ["red", "grey"])
    Path("short.csv").write_text("a.png,x\n")
    with pytest.raises(curvgan.CurvganError, match="with their folders"):
        classes(chosen="short.csv")


def test_a_run_prints_and_stores_its_classes(capsys):
    pytest.importorskip("tyro")
    from tests.helpers.runs import TINY, train

    save("a.png", "b.png", "c.png")
    Path("mine.csv").write_text("a.png,[dog]\nb.png,Cat\nc.png,[dog]\n")
    assert train("run", 1, *TINY, "--data", "set", "--labels-from", "mine.csv") == train("run", 2, "--resume") == 0
    assert "'Cat' 1, '[dog]' 2." in capsys.readouterr().out
    settings = curvgan.load_run("run").settings
    assert (settings.class_names, settings.class_counts) == (("Cat", "[dog]"), (1, 2))
    assert json.loads(Path("run/config.json").read_text())["class_names"] == ["Cat", "[dog]"]
    Path("mine.csv").write_text("a.png,Cat\nb.png,Cat\nc.png,[dog]\n")
    assert train("run", 3, "--resume") == 2


@pytest.mark.parametrize(
    "table",
    [
        "filename,cat,dog,Unlabeled\na.png,1,0,0\nb.png,0,1,0\nc.png,0,0,1\n",
        "file,class_weight,True Label\na.png,1,cat\nb.png,2,dog\nc.png,2,Unlabeled\n",
        "file,subclass,category_name\na.png,1,cat\nb.png,2,dog\nc.png,2,Unlabeled\n",
    ],
)
def test_a_word_inside_a_title_does_not_make_it_the_column_of_labels(table):
    save("a.png", "b.png", "c.png")
    Path("set/index.csv").write_text(table)
    assert classes() == ["cat", "dog", "Unlabeled"]


def test_nor_does_it_where_no_other_title_fits():
    save("a.png", "b.png", "c.png")
    Path("set/index.csv").write_text("file,species,is_labeled\na.png,cat,1\nb.png,dog,1\nc.png,cat,0\n")
    with pytest.raises(curvgan.CurvganError, match="several columns"):
        classes()
