"""The class of each image, and those that are packed with an array of images."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan.data import _arrays
from curvgan.data._images import Labels

MAX_CLASSES = 1000
WAYS = (
    "Sort image files into a folder for each class, list them in a CSV file with their labels, or use IDX, CIFAR or an "
    ".npz file with an array 'labels'."
)
_LABEL_KEY = r"label|class|target|^y($|_)|_y$"


def from_packed(files: Sequence[Path], key: str | None, count: int, source: str, chosen: str | None) -> Labels:
    if chosen is not None:
        raise CurvganError(f"{flag('labels_from')} is for image files, and {source} is an array. Leave it out.")
    return numbered(np.concatenate([_stored_with(file, key, count) for file in files]), count, source)


def _stored_with(path: Path, key: str | None, count: int) -> np.ndarray:
    if key is not None:
        lengths = {name: shape[0] for name, shape in _arrays.shapes_in(path).items() if 0 < len(shape) < 3}
        keys = [name for name, n in lengths.items() if n == count and re.search(_LABEL_KEY, name, re.IGNORECASE)]
        # If the splits are equally long, choose the labels of the split that the images are from.
        for part in ("train", "test", "val"):
            keys = [name for name in keys if (part in name.lower()) == (part in key.lower())] or keys
        if len(keys) != 1:
            raise CurvganError(f"{path} holds {'several' if keys else 'no'} arrays of {count:,} labels. {WAYS}")
        return _arrays.read_array(path, keys[0])[0]
    if path.suffix.lower() == ".bin":
        # CIFAR-100's fine label is the second of its two.
        return _arrays.cifar_records(path)[:, -1 - _arrays.CIFAR_PIXELS]
    name = re.sub(r"images([-.])idx3(-ubyte)(\.gz)?$", r"labels\1idx1\2", path.name)
    beside = [file for file in (path.with_name(name), path.with_name(f"{name}.gz")) if file.is_file()]
    if name == path.name or not beside:
        raise CurvganError(f"{path} has no labels{'' if name == path.name else f': {name} is not beside it'}. {WAYS}")
    return _arrays.read_array(beside[0])[0]


def numbered(labels: np.ndarray, count: int, source: str) -> Labels:
    """Number the classes from zero, in sorted order."""
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.dtype.kind == "f" and (fractions := labels[(labels != labels.round()) | np.isinf(labels)]).size:
        raise CurvganError(
            f"The labels of {source} are continuous, such as {fractions[0]:g}, and not one class for each image. "
            f"Store integers, names or one-hot rows, or train without {flag('labels')}."
        )
    if labels.size != count:
        raise CurvganError(
            f"The labels of {source} are {labels.dtype} of shape {labels.shape}, not one class for each of its "
            f"{count:,} images. Continuous labels and attributes are not read. Store integers, names or one-hot rows."
        )
    classes, numbers = np.unique(labels.ravel(), return_inverse=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise CurvganError(
            f"{flag('labels')} needs 2 to {MAX_CLASSES:,} classes, and finds {len(classes):,} in {source}. {WAYS}"
        )
    names = classes.astype(np.int64) if classes.dtype.kind == "f" else classes
    return Labels(numbers, tuple(names.astype(str).tolist()), source)
