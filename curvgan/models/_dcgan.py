"""DCGAN (Radford, Metz and Chintala 2016), its bare convolutions, and the small GAN that it was timed against."""

from itertools import pairwise

from torch import nn

from curvgan.models._networks import Discriminator, Generator, doublings, ends


def dcgan(
    *,
    size: int = 64,
    channels: int = 3,
    width: int = 64,
    latent: int = 100,
    classes: int | None = None,
    critic_norm: bool = True,
) -> tuple[Generator, Discriminator]:
    """Build a DCGAN for square images in [-1, 1], with BatchNorm and the paper's initialisation.

    Args:
        size: The images' side: 16, 32, 64 or 128.
        channels: The number of image channels.
        width: The number of channels in the layers next to the image. It doubles each time the resolution halves.
        latent: The number of noise values.
        classes: The number of classes, for a conditional GAN.
        critic_norm: If false, the discriminator has no BatchNorm, and has biases and PyTorch's own initialisation.

    Returns:
        The generator and the discriminator.

    Examples:
        >>> G, D = curvgan.models.dcgan(size=32, width=8)
        >>> G(torch.randn(2, *G.latent_shape)).shape
        torch.Size([2, 3, 32, 32])
    """
    levels = doublings("dcgan", size, classes, channels=channels, width=width, latent=latent)
    ups, downs = _convolutions(levels, channels, width, *ends(latent, classes), biases=(False, not critic_norm))
    generator: list[nn.Module] = []
    for up in ups[:-1]:
        generator += [up, nn.BatchNorm2d(up.out_channels), nn.ReLU(inplace=True)]
    discriminator: list[nn.Module] = [downs[0], nn.LeakyReLU(0.2, inplace=True)]
    for down in downs[1:-1]:
        discriminator += [down, *[nn.BatchNorm2d(down.out_channels)] * critic_norm, nn.LeakyReLU(0.2, inplace=True)]
    for layer in (*ups, *downs) if critic_norm else ups:
        nn.init.normal_(layer.weight, 0.0, 0.02)
    for norm in (*generator, *discriminator):
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, 1.0, 0.02)
    G = Generator([*generator, ups[-1], nn.Tanh()], (latent, 1, 1), classes)
    return G, Discriminator([*discriminator, downs[-1]], classes)


def dcgan_plain() -> tuple[Generator, Discriminator]:
    """Return a generator and a discriminator with only the ten convolutions of the 64x64 DCGAN, and their biases.

    Examples:
        >>> G, D = curvgan.models.dcgan_plain()
    """
    ups, downs = _convolutions(4, 3, 64, 100, 1, biases=(True, True))
    return Generator(ups, (100, 1, 1)), Discriminator(downs)


def _convolutions(
    levels: int, channels: int, width: int, latent: int, outputs: int, *, biases: tuple[bool, bool]
) -> tuple[list[nn.ConvTranspose2d], list[nn.Conv2d]]:
    widths = [channels, *(width << level for level in range(levels))]
    ups = [nn.ConvTranspose2d(latent, widths[-1], 4, bias=biases[0])]
    ups += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=biases[0]) for wide, narrow in pairwise(reversed(widths))]
    downs = [nn.Conv2d(narrow, wide, 4, 2, 1, bias=biases[1]) for narrow, wide in pairwise(widths)]
    return ups, [*downs, nn.Conv2d(widths[-1], outputs, 4, bias=biases[1])]


def small() -> tuple[Generator, Discriminator]:
    """Return a small generator and discriminator for 3x32x32 images, from 96 noise values.

    Examples:
        >>> G, D = curvgan.models.small()
    """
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
