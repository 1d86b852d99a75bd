"""A small CycleGAN (Zhu et al. 2017)."""

from torch import Tensor, nn

from curvgan.models._networks import require_sizes


def cyclegan(*, channels: int = 3, width: int = 16, blocks: int = 2) -> tuple[nn.ModuleDict, nn.ModuleDict]:
    """Build a small CycleGAN for images in [-1, 1] whose sides are multiples of 4, from 16.

    Args:
        channels: The number of image channels.
        width: The number of channels in the layers next to the image.
        blocks: The number of residual blocks in each translator.

    Returns:
        The translators ``G["ab"]`` and ``G["ba"]``, and the patch critics ``D["a"]`` and ``D["b"]``.

    Examples:
        >>> G, D = curvgan.models.cyclegan(width=4)
        >>> translated = G["ab"](torch.zeros(2, 3, 16, 16))
    """
    require_sizes("cyclegan", channels=channels, width=width, blocks=blocks)
    G = nn.ModuleDict({way: _translator(channels, width, blocks) for way in ("ab", "ba")})
    return G, nn.ModuleDict({domain: _critic(channels, width) for domain in "ab"})


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = (_reflected(width, width, 3) for _ in range(2))
        self.main = nn.Sequential(*_normalised(first), second, nn.InstanceNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.main(x)


def _reflected(inputs: int, outputs: int, kernel: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)


def _normalised(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU(inplace=True)]


def _translator(channels: int, width: int, blocks: int) -> nn.Sequential:
    layers = _normalised(_reflected(channels, width, 7))
    for narrow in (width, 2 * width):
        layers += _normalised(nn.Conv2d(narrow, 2 * narrow, 3, 2, 1, bias=False))
    layers += [Residual(4 * width) for _ in range(blocks)]
    for narrow in (2 * width, width):
        layers += _normalised(nn.ConvTranspose2d(2 * narrow, narrow, 3, 2, 1, output_padding=1, bias=False))
    return nn.Sequential(*layers, _reflected(width, channels, 7, bias=True), nn.Tanh())


def _critic(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False),
        nn.InstanceNorm2d(2 * width),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(2 * width, 1, 4, 1, 1),
    )
