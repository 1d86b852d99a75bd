"""Built-in generators and discriminators. Each function returns the pair ``(G, D)``.

A generator's ``latent_shape`` is the shape of one noise sample, and a discriminator returns one logit per image.
Where a pair is built with ``classes``, both take the labels as a second argument.
"""

from curvgan.models._cyclegan import cyclegan
from curvgan.models._dcgan import dcgan, dcgan_plain, small
from curvgan.models._mlp import mlp
from curvgan.models._poisson import poisson
from curvgan.models._residual import r3gan, resnet

__all__ = ["cyclegan", "dcgan", "dcgan_plain", "mlp", "poisson", "r3gan", "resnet", "small"]
