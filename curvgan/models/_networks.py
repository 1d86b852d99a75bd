"""What the built-in models share."""

from collections.abc import Iterable

from torch import Tensor, nn

from curvgan._errors import CurvganError


def require_sizes(model: str, **sizes: int) -> None:
    for name, value in sizes.items():
        if not isinstance(value, int) or value < 1:
            raise CurvganError(f"{model} needs a positive integer for {name}, not {value!r}.")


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
