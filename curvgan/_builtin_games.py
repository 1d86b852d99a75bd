"""The built-in models as games on the shipped images."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan import data, models
from curvgan._game.game import Game

Built = tuple[Game, tuple[Any, ...]]


def _minimax(
    pair: Callable[[], tuple[Any, Any]], size: int, batch_size: int, device: torch.device, dtype: torch.dtype
) -> Built:
    images, _ = data.fashion_mnist(batch_size, size=size, channels=3)
    G, D = (network.to(device, dtype) for network in pair())

    def loss(real: Tensor, noise: Tensor) -> Tensor:
        return F.softplus(-D(real)).mean() + F.softplus(D(G(noise))).mean()

    batch = images, torch.randn(batch_size, *G.latent_shape)
    return Game({"G": G, "D": D}, loss, maximize="G"), tuple(tensor.to(device, dtype) for tensor in batch)


# Each takes batch_size, device and dtype, like a user's own function.
GAMES: dict[str, Callable[..., Built]] = {
    "dcgan": partial(_minimax, models.dcgan, 64),
    "dcgan-plain": partial(_minimax, models.dcgan_plain, 64),
    "small": partial(_minimax, models.small, 32),
}
