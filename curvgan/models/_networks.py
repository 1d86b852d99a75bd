"""The two shells that hold the built-in layers."""

from collections.abc import Iterable

from torch import Tensor, nn


class Generator(nn.Module):
    def __init__(self, layers: Iterable[nn.Module], latent_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.main = nn.Sequential(*layers)
        self.latent_shape = latent_shape

    def forward(self, noise: Tensor) -> Tensor:
        return self.main(noise)


class Discriminator(nn.Module):
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.main = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        return self.main(images).flatten()
