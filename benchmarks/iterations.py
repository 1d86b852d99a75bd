"""Whole iterations of GAN trainers: the critic's turn and then the generator's, each with its step of Adam."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import curvgan
from benchmarks.families import FAMILIES, Family
from benchmarks.families.generators import dcgan, resnet

Step = Callable[[], object]
Penalty = Literal["none", "R1", "WGAN-GP"]


class Recipe(NamedTuple):
    family: Callable[[], Family]
    penalty: Penalty


RECIPES = {
    "dcgan": Recipe(dcgan, "none"),
    "resnet": Recipe(resnet, "none"),
    "unet": Recipe(FAMILIES["unet"], "none"),
    "attention": Recipe(FAMILIES["attention"], "none"),
    "dcgan_gp": Recipe(partial(dcgan, batch=16), "WGAN-GP"),
    "resnet_r1": Recipe(partial(resnet, batch=8), "R1"),
    "modulated_r1": Recipe(FAMILIES["modulated"], "R1"),
    "tall_r1": Recipe(FAMILIES["tall"], "R1"),
}


def slope_norms(scores: Tensor, samples: Tensor) -> Tensor:
    """Squared, for each sample."""
    (slopes,) = torch.autograd.grad(scores.sum(), samples, create_graph=True)
    return slopes.square().sum(list(range(1, slopes.dim())))


def iteration(family: Family, penalty: Penalty) -> Step:
    G, D, real, noise = family
    for_G, for_D = (torch.optim.Adam(network.parameters(), 1e-4, betas=(0.0, 0.99)) for network in (G, D))

    def critic_loss(fake: Tensor) -> Tensor:
        samples = real.detach().requires_grad_(penalty == "R1")
        scores = D(samples)
        loss = F.softplus(-scores).mean() + F.softplus(D(fake)).mean()
        if penalty == "WGAN-GP":
            shares = torch.rand(len(real), *[1] * (real.dim() - 1), dtype=real.dtype, device=real.device)
            between = torch.lerp(fake, real, shares).requires_grad_()
            return loss + 10 * (slope_norms(D(between), between).sqrt() - 1).square().mean()
        return loss + 5 * slope_norms(scores, samples).mean() if penalty == "R1" else loss

    def step() -> tuple[float, float]:
        with torch.no_grad():
            fake = G(noise.normal_())
        for_D.zero_grad()
        of_D = critic_loss(fake)
        of_D.backward()
        for_D.step()

        D.requires_grad_(False)
        for_G.zero_grad()
        of_G = F.softplus(-D(G(noise.normal_()))).mean()
        of_G.backward()
        for_G.step()
        D.requires_grad_(True)
        return of_D.item(), of_G.item()

    return step


def with_curvgan(family: Family, penalty: Penalty) -> Step:
    curvgan.compile(family.G)
    curvgan.compile(family.D)
    return iteration(family, penalty)


def in_channels_last(family: Family, penalty: Penalty) -> Step:
    for network in (family.G, family.D):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    real, noise = (t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in family[2:])
    return iteration(family._replace(real=real, noise=noise), penalty)


def with_torch_compile(family: Family, penalty: Penalty) -> Step:
    """It has no second derivative, so under a penalty it gets the generator alone."""
    torch.compiler.reset()
    for network in (family.G, family.D) if penalty == "none" else (family.G,):
        network.forward = torch.compile(network.forward, dynamic=False)
    return iteration(family, penalty)


WAYS: dict[str, Callable[[Family, Penalty], Step]] = {
    "plain": iteration,
    "curvgan": with_curvgan,
    "channels_last": in_channels_last,
    "torch.compile": with_torch_compile,
}
