"""Images from images, with critics of patches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.families.parts import Family, Skip, leaky


class Bypass(nn.Sequential):
    """One level of a U-Net."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([input, super().forward(input)], 1)


def _unet(layer: Callable[[int, int, int], nn.Module], mode: str) -> nn.Module:
    """``layer`` takes its inputs, its outputs and its stride."""

    def level(width: int, inner: nn.Module, inner_width: int) -> nn.Module:
        up = nn.Upsample(scale_factor=2, mode=mode)
        return Bypass(layer(width, 2 * width, 2), inner, up, layer(inner_width, width, 1))

    levels = level(32, level(64, Skip(layer(128, 128, 1)), 128), 128)
    return nn.Sequential(layer(3, 32, 1), levels, nn.ReflectionPad2d(3), nn.Conv2d(64, 3, 7), nn.Tanh())


def _patch_critic(norm: Callable[[int], nn.Module], activation: Callable[[], nn.Module]) -> nn.Module:
    middle = [m for c, s in ((32, 2), (64, 1)) for m in (nn.Conv2d(c, 2 * c, 4, s, 1), norm(2 * c), activation())]
    return nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), activation(), *middle, nn.Conv2d(128, 1, 4, 1, 1))


def unet() -> Family:
    """Reflection padding and instance norm, at batch 2."""

    def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3, stride), nn.InstanceNorm2d(outputs), nn.ReLU()
        )

    return Family(
        _unet(layer, "nearest"),
        _patch_critic(nn.InstanceNorm2d, leaky),
        torch.randn(2, 3, 64, 64),
        torch.randn(2, 3, 64, 64),
    )


def unet_group_norm() -> Family:
    """Group norm, SiLU and bilinear resampling."""

    def norm(width: int) -> nn.Module:
        return nn.GroupNorm(8, width)

    def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), norm(outputs), nn.SiLU())

    return Family(
        _unet(layer, "bilinear"), _patch_critic(norm, nn.SiLU), torch.randn(8, 3, 32, 32), torch.randn(8, 3, 32, 32)
    )


def pixel_shuffle() -> Family:
    """Four-fold super-resolution, with PReLU and kernels of 9x9 beside the images."""

    def block() -> nn.Module:
        first, second = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
        return Skip(first, nn.BatchNorm2d(32), nn.PReLU(), second, nn.BatchNorm2d(32))

    up = [m for _ in range(2) for m in (nn.Conv2d(32, 128, 3, padding=1), nn.PixelShuffle(2), nn.PReLU(32))]
    G = nn.Sequential(nn.Conv2d(3, 32, 9, padding=4), nn.PReLU(), block(), block(), *up, nn.Conv2d(32, 3, 9, padding=4))
    layers = (32, 32, 2), (32, 64, 1), (64, 64, 2), (64, 128, 2)
    down = [m for a, b, s in layers for m in (nn.Conv2d(a, b, 3, s, 1), nn.BatchNorm2d(b), leaky())]
    D = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), leaky(), *down, nn.AdaptiveAvgPool2d(1), nn.Conv2d(128, 1, 1))
    return Family(G, D, torch.randn(8, 3, 48, 48), torch.randn(8, 3, 12, 12))
