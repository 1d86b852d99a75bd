"""Images from noise, by convolutions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import curvgan
from benchmarks.families.parts import Family, Skip, leaky


def dcgan(width: int = 32, batch: int = 32) -> Family:
    return Family(*curvgan.models.dcgan(width=width), torch.randn(batch, 3, 64, 64), torch.randn(batch, 100, 1, 1))


def _ladder(width: int, block: Callable[[bool], nn.Module], mode: str, batch: int = 16) -> Family:
    """From 4x4 to 32x32 and back, with a residual block at each size."""
    up = [m for _ in range(3) for m in (nn.Upsample(scale_factor=2, mode=mode), block(False))]
    down = [m for _ in range(3) for m in (block(True), nn.AvgPool2d(2))]
    G = nn.Sequential(nn.Linear(64, 16 * width), nn.Unflatten(1, (width, 4, 4)), *up, nn.Conv2d(width, 3, 1), nn.Tanh())
    D = nn.Sequential(nn.Conv2d(3, width, 1), *down, nn.Flatten(), nn.Linear(16 * width, 1))
    return Family(G, D, torch.randn(batch, 3, 32, 32), torch.randn(batch, 64))


def resnet(width: int = 64, batch: int = 16) -> Family:
    """3x3 convolutions, with BatchNorm in G and spectral norm in D."""

    def block(critic: bool) -> nn.Module:
        convolutions = [nn.Conv2d(width, width, 3, padding=1) for _ in range(2)]
        if critic:
            return Skip(*(m for c in convolutions for m in (nn.ReLU(), spectral_norm(c))))
        return Skip(*(m for c in convolutions for m in (nn.BatchNorm2d(width), nn.ReLU(), c)))

    return _ladder(width, block, "nearest", batch)


def grouped() -> Family:
    """Inverted bottlenecks with grouped 3x3 convolutions, and no normalisation."""

    def block(_: bool) -> nn.Module:
        return Skip(
            nn.Conv2d(48, 96, 1), leaky(), nn.Conv2d(96, 96, 3, padding=1, groups=6), leaky(), nn.Conv2d(96, 48, 1)
        )

    return _ladder(48, block, "bilinear")


class Modulated(nn.Module):
    """Each sample scales the kernel by a style of its own, so the batch becomes the groups."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(width, width, 3, 3))
        self.style = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.kernel * (1 + self.style(x.mean((2, 3))))[:, None, :, None, None]
        kernels = kernels * (kernels.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
        return F.conv2d(x.reshape(1, -1, *x.shape[2:]), kernels.flatten(0, 1), padding=1, groups=len(x)).view(x.shape)


def modulated() -> Family:
    return _ladder(
        64, lambda critic: Skip(nn.Conv2d(64, 64, 3, padding=1) if critic else Modulated(64), leaky()), "nearest"
    )


def five_by_five() -> Family:
    """Strided 5x5 kernels, on widths that are no powers of two, with ELU."""

    def up(inputs: int, outputs: int) -> nn.Module:
        return nn.ConvTranspose2d(inputs, outputs, 5, 2, 2, output_padding=1)

    start = nn.Linear(64, 16 * 160), nn.Unflatten(1, (160, 4, 4))
    G = nn.Sequential(*start, nn.ELU(), up(160, 80), nn.ELU(), up(80, 40), nn.ELU(), up(40, 3), nn.Tanh())
    down = [m for a, b in ((3, 40), (40, 80), (80, 160)) for m in (nn.Conv2d(a, b, 5, 2, 2), nn.ELU())]
    D = nn.Sequential(*down, nn.Flatten(), nn.Linear(16 * 160, 1))
    return Family(G, D, torch.randn(32, 3, 32, 32), torch.randn(32, 64))
