"""The shipped sample of Fashion-MNIST. ``FASHION_MNIST_LICENSE`` beside this file has its licence and credit."""

from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.errors import CurvganError

SAMPLE_SIZE = 2048
CLASS_NAMES = "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"


def fashion_mnist(count: int = SAMPLE_SIZE, *, size: int = 28, channels: int = 1) -> tuple[Tensor, Tensor]:
    """Load the first images of Fashion-MNIST's training set, which ship with curvgan.

    Args:
        count: The number of images, up to 2,048.
        size: The side that the images are resized to, bilinearly.
        channels: The number of channels. Each repeats the grey level.

    Returns:
        The images as float32 in [-1, 1], and their class labels.

    Examples:
        >>> images, labels = curvgan.data.fashion_mnist(8, size=32)
        >>> images.shape
        torch.Size([8, 1, 32, 32])
    """
    if not 1 <= count <= SAMPLE_SIZE:
        raise CurvganError(f"The shipped sample has {SAMPLE_SIZE} images. Ask for 1 to {SAMPLE_SIZE}, not {count}.")
    if size < 1 or channels < 1:
        raise CurvganError(f"size and channels must be positive, not {size} and {channels}.")
    with files("curvgan.data").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as archive:
        images, labels = (torch.from_numpy(archive[key][:count]) for key in ("images", "labels"))
    return resized(images[:, None] / 127.5 - 1, size, channels), labels.long()


def resized(images: Tensor, size: int, channels: int) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True).clamp_(-1, 1).repeat(1, channels, 1, 1)
