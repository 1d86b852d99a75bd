"""What the families share."""

from typing import NamedTuple

from torch import Tensor, nn


class Family(NamedTuple):
    """``noise`` is whatever the generator takes, which for a translator is an image."""

    G: nn.Module
    D: nn.Module
    real: Tensor
    noise: Tensor


class Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def leaky() -> nn.Module:
    return nn.LeakyReLU(0.2)
