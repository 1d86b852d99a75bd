"""The built-in models as games on the shipped images."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import data, losses, models
from curvgan._game.game import Game

Built = tuple[Game, tuple[Any, ...]]
SNEAKER, ANKLE_BOOT = 7, 9


def _minimax(
    pair: Callable[[], tuple[Any, Any]], size: int, batch_size: int, device: torch.device, dtype: torch.dtype
) -> Built:
    images, _ = data.fashion_mnist(batch_size, size=size, channels=3)
    G, D = (network.to(device, dtype) for network in pair())

    def loss(real: Tensor, noise: Tensor) -> Tensor:
        return losses.minimax(D(real), D(G(noise)))

    batch = images, torch.randn(batch_size, *G.latent_shape)
    return Game({"G": G, "D": D}, loss, maximize="G"), tuple(tensor.to(device, dtype) for tensor in batch)


def translation_losses(G: nn.ModuleDict, D: nn.ModuleDict, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """CycleGAN's least-squares, cycle and identity terms, with the paper's weights."""
    terms = []
    for source, target, there, back in ((a, b, "ab", "ba"), (b, a, "ba", "ab")):
        fake, critic = G[there](source), D[there[1]]
        term = losses.least_squares(critic(target), critic(fake))
        cycle, identity = F.l1_loss(G[back](fake), source), F.l1_loss(G[there](target), target)
        terms.append({"G": 2 * term["G"] + 10 * cycle + 5 * identity, "D": term["D"]})
    return {player: terms[0][player] + terms[1][player] for player in "GD"}


def _cyclegan(batch_size: int, device: torch.device, dtype: torch.dtype) -> Built:
    images, labels = data.fashion_mnist(size=32, channels=3)
    domains = (images[labels == label] for label in (SNEAKER, ANKLE_BOOT))
    G, D = (network.to(device, dtype) for network in models.cyclegan())
    batch = tuple(domain[torch.arange(batch_size) % len(domain)].to(device, dtype) for domain in domains)
    return Game({"G": G, "D": D}, partial(translation_losses, G, D)), batch


# Each takes batch_size, device and dtype, like a user's own function.
GAMES: dict[str, Callable[..., Built]] = {
    "dcgan": partial(_minimax, models.dcgan, 64),
    "dcgan-plain": partial(_minimax, models.dcgan_plain, 64),
    "small": partial(_minimax, models.small, 32),
    "cyclegan": _cyclegan,
}
