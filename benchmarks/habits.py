"""Training steps written as public code is: with several backward calls, logging, NumPy, coins and custom Functions."""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import grad

from benchmarks.families.generators import resnet
from curvgan import models


class Trainer(NamedTuple):
    """``step`` draws its own batch, and leaves gradients in the networks."""

    networks: Sequence[nn.Module]
    step: Callable[[], object]


def slope_norms(scores: Tensor, samples: Tensor) -> Tensor:
    """Squared, for each sample."""
    slopes = grad(scores, samples, torch.ones_like(scores), create_graph=True)[0]
    return slopes.view(slopes.size(0), -1).pow(2).sum(1)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, new_width: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(width, new_width, 1, bias=False)
        self.branch = nn.Sequential(
            nn.LeakyReLU(0.2), nn.Conv2d(width, width, 3, 1, 1), nn.LeakyReLU(0.2), nn.Conv2d(width, new_width, 3, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.branch(x) + self.shortcut(x), 2)


def residual_critic(first_kernel: int, logits: int) -> nn.Sequential:
    """For images of 32 by 32 pixels."""
    blocks = (ResidualBlock(*widths) for widths in pairwise((32, 64, 128, 128)))
    first = nn.Conv2d(3, 32, first_kernel, padding="same")
    return nn.Sequential(first, *blocks, nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(128 * 4 * 4, logits))


class DomainCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.all_domains = residual_critic(3, logits=10)

    def forward(self, images: Tensor, domains: Tensor) -> Tensor:
        return self.all_domains(images)[torch.LongTensor(range(domains.size(0))), domains]


def logged() -> Trainer:
    """One backward call for each of three terms, and their values read for a log."""
    D = DomainCritic()

    def step() -> dict[str, float]:
        real = torch.randn(16, 3, 32, 32, requires_grad=True)
        domains = torch.randint(10, (16,))
        scores = D(real, domains)
        real_loss = F.softplus(-scores).mean()
        real_loss.backward(retain_graph=True)
        penalty = 10 * slope_norms(scores, real).mean()
        penalty.backward()
        fake_loss = F.softplus(D(torch.randn_like(real), domains)).mean()
        fake_loss.backward()
        return {"real": real_loss.item(), "fake": fake_loss.item(), "penalty": penalty.item()}

    return Trainer([D], step)


class BiasedLeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        result = F.leaky_relu(x + bias.view(1, -1, 1, 1), 0.2)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (result,) = ctx.saved_tensors
        for_x = torch.where(result > 0, gradient, gradient * 0.2)
        return for_x, for_x.sum([0, 2, 3])


class ScaledConvolution(nn.Module):
    """Its weights have unit variance, and are scaled at every call. With ``halves`` it blurs and then strides."""

    def __init__(self, width: int, new_width: int, *, halves: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(new_width, width, 3, 3))
        self.bias = nn.Parameter(torch.zeros(new_width))
        self.scale = np.sqrt(1 / (width * 9))
        taps = torch.tensor([1, 3, 3, 1]) / 8
        self.blur = nn.Buffer((taps[:, None] * taps).repeat(width, 1, 1, 1)) if halves else None

    def forward(self, x: Tensor) -> Tensor:
        if self.blur is None:
            x = F.conv2d(x, self.scale * self.weight, padding=1)
        else:
            x = F.conv2d(F.conv2d(x, self.blur, padding=2, groups=len(self.blur)), self.scale * self.weight, stride=2)
        return np.sqrt(2) * BiasedLeakyReLU.apply(x, self.bias)


class BatchDeviation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        deviation = torch.sqrt(x.var(dim=0, correction=0) + 1e-8).mean()
        return torch.cat([x, deviation.expand_as(x[:, :1])], dim=1)


def equalised() -> Trainer:
    """R1 on a critic with scaled weights, a custom Function in every layer and a minibatch deviation."""
    body = (ScaledConvolution(64, 64, halves=bool(layer % 2)) for layer in range(6))
    head = BatchDeviation(), ScaledConvolution(65, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 1)
    D = nn.Sequential(ScaledConvolution(3, 64), *body, *head)

    def step() -> None:
        scores = D(real := torch.randn(16, 3, 32, 32, requires_grad=True))
        (F.softplus(-scores).mean() + 5 * slope_norms(scores, real).mean()).backward()

    return Trainer([D], step)


class RandomAugmentation(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        if random.random() >= 0.5:
            return images
        return random.uniform(0.8, 1.2) * torch.roll(images.flip(-1), random.randint(-4, 4), dims=-2)


def coin() -> Trainer:
    """The hinge loss with R1, on a critic that augments its input when Python's coin says so."""
    D = nn.Sequential(RandomAugmentation(), residual_critic(1, logits=1))

    def step() -> float:
        scores = D(real := torch.randn(16, 3, 32, 32, requires_grad=True))
        hinge = F.relu(1 - scores).mean() + F.relu(1 + D(torch.randn_like(real))).mean()
        loss = hinge + slope_norms(scores, real).mean()
        loss.backward()
        return loss.item()

    return Trainer([D], step)


def numpy_noise() -> Trainer:
    """WGAN-GP with NumPy's random numbers, on a critic with instance norm."""
    layers: list[nn.Module] = [nn.Conv2d(3, 48, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for width in (48, 96, 192):
        norm = nn.InstanceNorm2d(2 * width, affine=True)
        layers += nn.Conv2d(width, 2 * width, 4, 2, 1), norm, nn.LeakyReLU(0.2, inplace=True)
    D = nn.Sequential(*layers, nn.Conv2d(384, 1, 4))

    def step() -> float:
        real = torch.randn(24, 3, 64, 64)
        fake = torch.randn(24, 3, 64, 64)
        weights = torch.from_numpy(np.random.uniform(size=(24, 1, 1, 1))).to(real)
        mixed = torch.lerp(fake, real, weights).requires_grad_()
        penalty = ((slope_norms(D(mixed), mixed).sqrt() - 1) ** 2).mean()
        loss = D(fake).mean() - D(real).mean() + 10 * penalty
        loss.backward()
        return loss.item()

    return Trainer([D], step)


class PeriodCritic(nn.Module):
    """It folds a sound into columns, and returns its scores with the features of every layer."""

    def __init__(self, period: int) -> None:
        super().__init__()
        strided = [nn.Conv2d(*widths, (5, 1), (3, 1), (2, 0)) for widths in pairwise((1, 32, 128, 256, 256))]
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            normed = map(nn.utils.weight_norm, [*strided, nn.Conv2d(256, 1, (3, 1), 1, (1, 0))])
            self.period = period
            self.convolutions = nn.ModuleList(normed)

    def forward(self, sound: Tensor) -> tuple[Tensor, list[Tensor]]:
        rows = math.ceil(sound.size(-1) / self.period)
        x = F.pad(sound, (0, rows * self.period - sound.size(-1)), mode="reflect").view(-1, 1, rows, self.period)
        *hidden, last = self.convolutions
        features = [x := F.leaky_relu(convolution(x), 0.1) for convolution in hidden]
        return torch.flatten(last(x), 1), features


def periods() -> Trainer:
    """Least squares with R1, on four critics of sound with hook-style weight norm and a batch of two."""
    critics = [PeriodCritic(period) for period in (2, 3, 5, 7)]

    def step() -> list[float]:
        real = torch.randn(2, 1, 4096, requires_grad=True)
        fake = torch.randn(2, 1, 4096)
        terms = []
        log = []
        for D in critics:
            on_real, _ = D(real)
            on_fake, _ = D(fake)
            terms.append(((on_real - 1) ** 2).mean() + (on_fake**2).mean() + slope_norms(on_real, real).mean())
            log.append(terms[-1].item())
        torch.stack(terms).sum().backward()
        return log

    return Trainer(critics, step)


def mixed_product() -> Trainer:
    """DCGAN's, by two calls of ``autograd.grad``."""
    G, D = models.dcgan()
    vector = [torch.randn_like(parameter) for parameter in D.parameters()]

    def step() -> Sequence[Tensor]:
        real = torch.randn(32, 3, 64, 64)
        noise = torch.randn(32, 100, 1, 1)
        loss = F.softplus(-D(real)).mean() + F.softplus(D(G(noise))).mean()
        return grad(grad(loss, list(D.parameters()), create_graph=True), list(G.parameters()), vector)

    return Trainer([G, D], step)


def _tanh_network(inputs: int, width: int, depth: int) -> nn.Sequential:
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def physics() -> Trainer:
    """The residual of Burgers' equation, which holds a second derivative."""
    field = _tanh_network(2, width=64, depth=4)

    def step() -> None:
        x = torch.rand(2048, 1, requires_grad=True)
        t = torch.rand(2048, 1, requires_grad=True)
        u = field(torch.cat([x, t], dim=1))
        u_t, u_x = (grad(u.sum(), variable, create_graph=True)[0] for variable in (t, x))
        u_xx = grad(u_x.sum(), x, create_graph=True)[0]
        (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean().backward()

    return Trainer([field], step)


def tiny() -> Trainer:
    """R1 on a critic of points in the plane, where there is little to gain."""
    D = _tanh_network(2, width=16, depth=3)

    def step() -> None:
        scores = D(real := torch.randn(64, 2, requires_grad=True))
        (D(torch.randn(64, 2)).mean() - scores.mean() + slope_norms(scores, real).mean()).backward()

    return Trainer([D], step)


class StyledLayer(nn.Module):
    """A convolution whose input is scaled by a style, and whose result is rescaled, made noisy and clipped."""

    def __init__(self, width: int, styles: int, *, doubles: bool) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(width, width, 3, 3))
        self.affine = nn.Parameter(torch.randn(width, styles))
        self.shift = nn.Parameter(torch.zeros(width))
        self.loudness = nn.Parameter(torch.tensor(0.1))
        self.doubles = doubles

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2) if self.doubles else x
        style = 1 + code @ self.affine.t() / math.sqrt(code.size(1))
        variance = style.pow(2) @ self.kernel.pow(2).sum([2, 3]).t()
        x = F.conv2d(x * style[..., None, None], self.kernel, padding=1) * torch.rsqrt(variance + 1e-8)[..., None, None]
        noise = torch.randn(x.size(0), 1, *x.shape[2:], device=x.device)
        x = x + self.loudness * noise + self.shift.reshape(1, -1, 1, 1)
        return torch.clamp(math.sqrt(2) * F.leaky_relu(x, 0.2), -256, 256)


class StyledGenerator(nn.Module):
    def __init__(self, width: int, styles: int) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.randn(1, width, 4, 4))
        self.layers = nn.ModuleList(StyledLayer(width, styles, doubles=bool(layer % 2)) for layer in range(7))
        self.to_image = nn.Conv2d(width, 3, 1)

    def forward(self, code: Tensor) -> Tensor:
        x = self.constant.expand(code.size(0), -1, -1, -1)
        for layer in self.layers:
            x = layer(x, code)
        return self.to_image(x)


def many_small() -> Trainer:
    """Both players' turns, with R1, on narrow networks whose layers each make about twenty small calls."""
    G = StyledGenerator(16, styles=32)
    body = (ScaledConvolution(16, 16, halves=bool(layer % 2)) for layer in range(6))
    D = nn.Sequential(ScaledConvolution(3, 16), *body, nn.Flatten(), nn.Linear(16 * 4 * 4, 1))

    def step() -> None:
        with torch.no_grad():
            fake = G(torch.randn(4, 32))
        scores = D(real := torch.randn(4, 3, 32, 32, requires_grad=True))
        (F.softplus(-scores).mean() + F.softplus(D(fake)).mean() + slope_norms(scores, real).mean()).backward()
        D.requires_grad_(False)
        F.softplus(-D(G(torch.randn(4, 32)))).mean().backward()
        D.requires_grad_(True)

    return Trainer([G, D], step)


class Latent(Tensor):
    """Noise that can draw itself anew. Its class spreads to all that is computed from it."""

    def resample(self) -> Tensor:
        return self.normal_()


def subclassed() -> Trainer:
    """Both players' turns without a penalty, with noise that is a subclass of ``Tensor``."""
    G, D, real, noise = resnet(width=48)
    latent = noise.as_subclass(Latent)

    def step() -> None:
        with torch.no_grad():
            fake = G(latent.resample())
        (F.relu(1 - D(real)).mean() + F.relu(1 + D(fake)).mean()).backward()
        D.requires_grad_(False)
        (-D(G(latent.resample())).mean()).backward()
        D.requires_grad_(True)

    return Trainer([G, D], step)


def _gate(both: Tensor, width: int) -> Tensor:
    return both[:, :width].tanh() * both[:, width:].sigmoid()


class GatedLayer(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(width, 2 * width, 3, padding=dilation, dilation=dilation)
        with warnings.catch_warnings(action="ignore"):
            self.gate = torch.jit.script(_gate)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate(self.convolution(x), x.size(1))


def scripted() -> Trainer:
    """R1 on sound, with a helper in TorchScript in every layer."""
    D = nn.Sequential(nn.Conv1d(1, 48, 8, 4), *(GatedLayer(48, 2**level) for level in range(5)), nn.Conv1d(48, 1, 1))

    def step() -> None:
        scores = D(real := torch.randn(8, 1, 2048, requires_grad=True))
        (F.softplus(-scores).mean() + slope_norms(scores, real).mean()).backward()

    return Trainer([D], step)


def ragged() -> Trainer:
    """R1 on a batch of another size at every step. Nothing is compiled, so this shows what that costs."""
    D = _tanh_network(2, width=64, depth=3)

    def step() -> None:
        scores = D(real := torch.randn(random.randrange(1000, 1500), 2, requires_grad=True))
        (F.softplus(-scores).mean() + slope_norms(scores, real).mean()).backward()

    return Trainer([D], step)


_BUILDERS = (
    *(logged, equalised, coin, numpy_noise, periods, mixed_product, physics, many_small),
    *(subclassed, scripted, ragged, tiny),
)
HABITS = {make.__name__: make for make in _BUILDERS}
