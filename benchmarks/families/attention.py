"""Networks with attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import spectral_norm

from benchmarks.families.parts import Family, leaky


class PixelAttention(nn.Module):
    """Each pixel attends to a pooled copy of its image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(width, width // 8, 1)
        self.key = nn.Conv2d(width, width // 8, 1)
        self.value = nn.Conv2d(width, width // 2, 1)
        self.back = nn.Conv2d(width // 2, width, 1)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x: Tensor) -> Tensor:
        keys, values = (F.max_pool2d(layer(x), 2).flatten(2) for layer in (self.key, self.value))
        weights = torch.bmm(self.query(x).flatten(2).mT, keys).softmax(-1)
        return x + self.gain * self.back(torch.bmm(values, weights.mT).unflatten(2, x.shape[2:]))


def attention() -> Family:
    """A DCGAN with spectral norm, and self-attention at 16x16."""

    def up(inputs: int, outputs: int, stride: int = 1, padding: int = 0) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, stride, padding), nn.BatchNorm2d(outputs), nn.ReLU()]

    def down(inputs: int, outputs: int) -> list[nn.Module]:
        return [spectral_norm(nn.Conv2d(inputs, outputs, 4, 2, 1)), leaky()]

    last = nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()
    G = nn.Sequential(*up(64, 128), *up(128, 64, 2, 1), *up(64, 64, 2, 1), PixelAttention(64), *last)
    D = nn.Sequential(*down(3, 64), PixelAttention(64), *down(64, 64), *down(64, 128), nn.Conv2d(128, 1, 4))
    return Family(G, D, torch.randn(32, 3, 32, 32), torch.randn(32, 64, 1, 1))


class Encoder(nn.Module):
    """Transformer blocks over the pixels of a map."""

    def __init__(self, width: int, pixels: int, depth: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(pixels, width) / 10)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, x: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # The hand-written step has no second derivative without this.
            return self.blocks(x.flatten(2).mT + self.positions).mT.reshape(x.shape)


def transformer() -> Family:
    """Both players work on 64 patches of 4x4 pixels."""
    start = nn.Linear(64, 64 * 96), nn.Unflatten(1, (96, 8, 8))
    G = nn.Sequential(*start, Encoder(96, 64, 1), nn.Conv2d(96, 48, 1), nn.PixelShuffle(4), nn.Tanh())
    D = nn.Sequential(
        nn.Conv2d(3, 96, 4, 4), Encoder(96, 64, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 1)
    )
    return Family(G, D, torch.randn(16, 3, 32, 32), torch.randn(16, 64))
