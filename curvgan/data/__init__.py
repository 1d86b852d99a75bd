"""Data that needs no download."""

from curvgan.data._mixtures import mixture, mixture_modes
from curvgan.data._sample import fashion_mnist

__all__ = ["fashion_mnist", "mixture", "mixture_modes"]
