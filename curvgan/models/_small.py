"""The GAN that the slow DCGAN was compared with: more parameters, and a discriminator of stride 1."""

from torch import nn

from curvgan.models._networks import Discriminator, Generator


def small() -> tuple[Generator, Discriminator]:
    """A pair for 3x32x32 images, from 96 noise values."""
    generator = [
        nn.Linear(96, 1024),
        nn.Linear(1024, 128 * 8 * 8),
        nn.Unflatten(1, (128, 8, 8)),
        nn.ConvTranspose2d(128, 64, 4, 2, 1),
        nn.ConvTranspose2d(64, 3, 4, 2, 1),
    ]
    discriminator: list[nn.Module] = []
    for channels in (3, 128):
        discriminator += [nn.Conv2d(channels, 128, 5), nn.LeakyReLU(0.01), nn.MaxPool2d(2)]
    discriminator += [nn.Flatten(), nn.Linear(3200, 1024), nn.LeakyReLU(0.01), nn.Linear(1024, 1)]
    return Generator(generator, (96,)), Discriminator(discriminator)
