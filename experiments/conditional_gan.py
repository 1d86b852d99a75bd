"""A class-conditional GAN. Copy this file, and run any command on it:

curvgan train --model experiments/conditional_gan.py:build --optimizer consensus --gamma 0.1 --out runs/conditional
curvgan check --model experiments/conditional_gan.py:build
"""

import torch
from torch import Tensor, nn

import curvgan

CLASSES = 10
NOISE = 64


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, NOISE)
        self.main = nn.Sequential(
            *(nn.ConvTranspose2d(2 * NOISE, 64, 7, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.main(torch.cat([noise, self.embedding(labels)], 1)[..., None, None])


class Discriminator(nn.Module):
    """It gives a logit for each class, and the label picks one."""

    def __init__(self) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, CLASSES)),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.main(images).gather(1, labels[:, None])


def build(batch_size: int, device: torch.device, dtype: torch.dtype) -> curvgan.Setup:
    images, classes = curvgan.data.fashion_mnist()
    G = Generator().to(device, dtype)
    D = Discriminator().to(device, dtype)

    def loss(real: Tensor, labels: Tensor, noise: Tensor) -> dict[str, Tensor]:
        # No detach: the game gives each player its own gradient.
        return curvgan.losses.non_saturating(D(real, labels), D(G(noise, labels), labels))

    def batch() -> tuple[Tensor, Tensor, Tensor]:
        chosen = torch.randint(len(images), (batch_size,))
        return images[chosen].to(dtype), classes[chosen], torch.randn(batch_size, NOISE, dtype=dtype)

    def sample() -> Tensor:
        """A row for each class."""
        labels = torch.arange(CLASSES, device=device).repeat_interleave(8)
        return G(torch.randn(len(labels), NOISE, device=device, dtype=dtype), labels)

    return curvgan.Setup(curvgan.Game({"G": G, "D": D}, loss), batch, sample)
