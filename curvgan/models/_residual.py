"""Residual GANs. Both keep ``width`` channels next to the image, and twice as many below it."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from curvgan.models._networks import Discriminator, Generator, doublings, ends

_GROUP = 16


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


def resnet(
    *, size: int = 32, channels: int = 3, width: int = 64, latent: int = 128, classes: int | None = None
) -> tuple[Generator, Discriminator]:
    """Build a ResNet GAN with BatchNorm in the generator and spectral norm in the discriminator (Miyato et al. 2018).

    Args:
        size: The images' side: 16, 32, 64 or 128.
        channels: The number of image channels.
        width: The number of channels in the layers next to the image. The other layers have twice as many.
        latent: The number of noise values.
        classes: The number of classes, for a conditional GAN.

    Returns:
        The generator and the discriminator.

    Examples:
        >>> G, D = curvgan.models.resnet(size=16, width=8)
    """
    levels = doublings("resnet", size, classes, channels=channels, width=width, latent=latent)
    inputs, outputs = ends(latent, classes)
    wide = 2 * width

    def convolution(before: int, after: int, kernel: int = 3) -> nn.Conv2d:
        layer = nn.Conv2d(before, after, kernel, padding=kernel // 2)
        nn.init.xavier_uniform_(layer.weight, 2**0.5 if kernel == 3 else 1)
        return layer

    def up(before: int, after: int) -> Residual:
        first = [nn.BatchNorm2d(before), nn.ReLU(), nn.Upsample(scale_factor=2), convolution(before, after)]
        second = [nn.BatchNorm2d(after), nn.ReLU(), convolution(after, after)]
        return Residual(first + second, [convolution(before, after, 1), nn.Upsample(scale_factor=2)])

    def down(before: int, after: int, is_first: bool = False) -> Residual:
        first, second, shortcut = (
            spectral_norm(convolution(n, after, k)) for n, k in ((before, 3), (after, 3), (before, 1))
        )
        body = [nn.ReLU(), first, nn.ReLU(), second, nn.AvgPool2d(2)]
        return Residual(body[is_first:], [nn.AvgPool2d(2), shortcut])

    widths = [width, *[wide] * levels]
    generator = [nn.Linear(inputs, 16 * wide), nn.Unflatten(1, (wide, 4, 4)), *(up(*w) for w in pairwise(widths[::-1]))]
    generator += [nn.BatchNorm2d(width), nn.ReLU(), convolution(width, channels), nn.Tanh()]
    discriminator = [down(channels, width, is_first=True), *(down(*w) for w in pairwise(widths[:-1])), nn.ReLU()]
    discriminator += [nn.AvgPool2d(4, divisor_override=1), nn.Flatten(), spectral_norm(nn.Linear(wide, outputs))]
    return Generator(generator, (latent,), classes), Discriminator(discriminator, classes)


def r3gan(
    *, size: int = 32, channels: int = 3, width: int = 64, latent: int = 64, classes: int | None = None
) -> tuple[Generator, Discriminator]:
    """Build a GAN of inverted bottlenecks, with bilinear resampling and no normalisation, after Huang et al. (2024).

    Each block starts as the identity. Train it with ``losses.relativistic`` and both the R1 and the R2 penalty.

    Args:
        size: The images' side: 16, 32, 64 or 128.
        channels: The number of image channels.
        width: The number of channels in the layers next to the image. The other layers have twice as many.
        latent: The number of noise values.
        classes: The number of classes, for a conditional GAN.

    Returns:
        The generator and the discriminator.

    Examples:
        >>> G, D = curvgan.models.r3gan(size=16, width=8)
    """
    levels = doublings("r3gan", size, classes, channels=channels, width=width, latent=latent)
    inputs, outputs = ends(latent, classes)
    wide = 2 * width

    def started(layer: nn.Conv2d | nn.Linear, gain: float = 1) -> nn.Module:
        nn.init.normal_(layer.weight, 0, gain / layer.weight[0].numel() ** 0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def block(outer: int) -> Residual:
        inner = 2 * outer
        grouped = nn.Conv2d(inner, inner, 3, padding=1, groups=1 if inner % _GROUP else inner // _GROUP)
        body = [started(nn.Conv2d(outer, inner, 1)), nn.LeakyReLU(0.2), started(grouped), nn.LeakyReLU(0.2)]
        return Residual([*body, started(nn.Conv2d(inner, outer, 1, bias=False), 0)], [])

    def resized(before: int, after: int) -> list[nn.Module]:
        return [] if before == after else [started(nn.Conv2d(before, after, 1, bias=False))]

    widths = [width, *[wide] * levels]
    generator = [started(nn.Linear(inputs, 16 * wide)), nn.Unflatten(1, (wide, 4, 4)), block(wide)]
    discriminator = [started(nn.Conv2d(channels, width, 1)), block(width)]
    for before, after in pairwise(widths[::-1]):
        generator += [*resized(before, after), nn.Upsample(scale_factor=2, mode="bilinear"), block(after)]
    for before, after in pairwise(widths):
        # Averaging 2x2 windows is the same as halving bilinearly.
        discriminator += [nn.AvgPool2d(2), *resized(before, after), block(after)]
    generator.append(started(nn.Conv2d(width, channels, 1), 0.5))
    discriminator += [started(nn.Conv2d(wide, wide, 4, groups=wide)), nn.Flatten(), started(nn.Linear(wide, outputs))]
    return Generator(generator, (latent,), classes), Discriminator(discriminator, classes)
