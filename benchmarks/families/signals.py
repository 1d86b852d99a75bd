"""Sound and volumes."""

import torch
from torch import nn

from benchmarks.families.parts import Family, leaky


def audio() -> Family:
    up = [m for c in (256, 128) for m in (nn.ConvTranspose1d(c, c // 2, 16, 8, 4), leaky())]
    down = [m for c in (16, 64) for m in (nn.Conv1d(c, 4 * c, 41, 4, 20, groups=c // 4), leaky())]
    G = nn.Sequential(nn.Conv1d(80, 256, 7, padding=3), leaky(), *up, nn.Conv1d(64, 1, 7, padding=3), nn.Tanh())
    D = nn.Sequential(
        nn.Conv1d(1, 16, 15, padding=7), leaky(), *down, nn.Conv1d(256, 256, 5), leaky(), nn.Conv1d(256, 1, 3)
    )
    return Family(G, D, torch.randn(8, 1, 4096), torch.randn(8, 80, 64))


def tall() -> Family:
    """A critic of sound folded into three columns, with kernels of 5x1, at batch 2."""
    up = [m for c in (128, 64) for m in (nn.ConvTranspose1d(c, c // 2, 16, 8, 4), leaky())]
    G = nn.Sequential(nn.Conv1d(80, 128, 7, padding=3), leaky(), *up, nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())
    widths = (1, 32), (32, 128), (128, 256)
    down = [m for a, b in widths for m in (nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)), leaky())]
    last = nn.Conv2d(256, 256, (5, 1), 1, (2, 0)), leaky(), nn.Conv2d(256, 1, (3, 1), 1, (1, 0))
    D = nn.Sequential(nn.Unflatten(2, (-1, 3)), *down, *last)
    return Family(G, D, torch.randn(2, 1, 6144), torch.randn(2, 80, 96))


def voxels() -> Family:
    """A DCGAN in three dimensions."""

    def up(inputs: int, outputs: int, stride: int = 1, padding: int = 0) -> list[nn.Module]:
        return [nn.ConvTranspose3d(inputs, outputs, 4, stride, padding, bias=False), nn.BatchNorm3d(outputs), nn.ReLU()]

    def down(inputs: int) -> list[nn.Module]:
        return [nn.Conv3d(inputs, 2 * inputs, 4, 2, 1, bias=False), nn.BatchNorm3d(2 * inputs), leaky()]

    G = nn.Sequential(
        *up(64, 64), *up(64, 32, 2, 1), *up(32, 16, 2, 1), nn.ConvTranspose3d(16, 1, 4, 2, 1), nn.Sigmoid()
    )
    D = nn.Sequential(nn.Conv3d(1, 16, 4, 2, 1), leaky(), *down(16), *down(32), nn.Conv3d(64, 1, 4))
    return Family(G, D, torch.rand(8, 1, 32, 32, 32), torch.randn(8, 64, 1, 1, 1))
