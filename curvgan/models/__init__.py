"""Built-in generators and discriminators. Each function returns the pair ``(G, D)``.

A generator's ``latent_shape`` is the shape of one noise sample, and a discriminator returns one logit per image.
"""

from curvgan.models._cyclegan import cyclegan
from curvgan.models._dcgan import dcgan, dcgan_plain, small
from curvgan.models._mlp import mlp

__all__ = ["cyclegan", "dcgan", "dcgan_plain", "mlp", "small"]
