"""Real images that need no download."""

from curvgan.data._sample import fashion_mnist

__all__ = ["fashion_mnist"]
