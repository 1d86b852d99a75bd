"""Cut the shipped sample from Fashion-MNIST's training files (Debian: dataset-fashion-mnist)."""

import gzip
from pathlib import Path

import numpy as np
import tyro

COUNT = 2048


def main(
    source: Path = Path("/usr/share/datasets/fashion-mnist"),
    out: Path = Path(__file__).parents[1] / "curvgan" / "data" / "fashion_mnist.npz",
) -> None:
    """Write the first 2,048 training images and their labels.

    Args:
        source: The folder that holds the gzipped IDX files.
        out: The archive to write.
    """

    def read(name: str, header: int, size: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, size, header)

    images = read("train-images-idx3-ubyte.gz", 16, COUNT * 28 * 28).reshape(COUNT, 28, 28)
    np.savez_compressed(out, images=images, labels=read("train-labels-idx1-ubyte.gz", 8, COUNT))


if __name__ == "__main__":
    tyro.cli(main)
