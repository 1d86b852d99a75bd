"""GANs of several families, in plain PyTorch. Each builder gives ``G, D, real, noise``."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import curvgan

Family = tuple[nn.Module, nn.Module, Tensor, Tensor]


class Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _act() -> nn.Module:
    return nn.LeakyReLU(0.2)


def ring() -> Family:
    return *curvgan.models.mlp(), curvgan.data.mixture("ring", 512), torch.randn(512, 16)


def dcgan() -> Family:
    return *curvgan.models.dcgan(width=32), torch.randn(32, 3, 64, 64), torch.randn(32, 100, 1, 1)


def _ladder(width: int, block: Callable[[bool], nn.Module], mode: str) -> Family:
    """From 4x4 to 32x32 and back, with a residual block at each size."""
    up = [m for _ in range(3) for m in (nn.Upsample(scale_factor=2, mode=mode), block(False))]
    down = [m for _ in range(3) for m in (block(True), nn.AvgPool2d(2))]
    G = nn.Sequential(nn.Linear(64, 16 * width), nn.Unflatten(1, (width, 4, 4)), *up, nn.Conv2d(width, 3, 1), nn.Tanh())
    D = nn.Sequential(nn.Conv2d(3, width, 1), *down, nn.Flatten(), nn.Linear(16 * width, 1))
    return G, D, torch.randn(16, 3, 32, 32), torch.randn(16, 64)


def resnet() -> Family:
    """3x3 convolutions, with BatchNorm in G and spectral norm in D."""

    def block(critic: bool) -> nn.Module:
        convolutions = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)]
        if critic:
            return Skip(*(m for c in convolutions for m in (nn.ReLU(), spectral_norm(c))))
        return Skip(*(m for c in convolutions for m in (nn.BatchNorm2d(64), nn.ReLU(), c)))

    return _ladder(64, block, "nearest")


def grouped() -> Family:
    """Inverted bottlenecks with grouped 3x3 convolutions, and no normalisation."""

    def block(_: bool) -> nn.Module:
        return Skip(
            nn.Conv2d(48, 96, 1), _act(), nn.Conv2d(96, 96, 3, padding=1, groups=6), _act(), nn.Conv2d(96, 48, 1)
        )

    return _ladder(48, block, "bilinear")


class Modulated(nn.Module):
    """Each sample scales the kernel by a style of its own, so the batch becomes the groups."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel, self.style = nn.Parameter(torch.randn(width, width, 3, 3)), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.kernel * (1 + self.style(x.mean((2, 3))))[:, None, :, None, None]
        kernels = kernels * (kernels.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
        return F.conv2d(x.reshape(1, -1, *x.shape[2:]), kernels.flatten(0, 1), padding=1, groups=len(x)).view(x.shape)


def modulated() -> Family:
    return _ladder(
        64, lambda critic: Skip(nn.Conv2d(64, 64, 3, padding=1) if critic else Modulated(64), _act()), "nearest"
    )


def audio() -> Family:
    up = [m for c in (256, 128) for m in (nn.ConvTranspose1d(c, c // 2, 16, 8, 4), _act())]
    down = [m for c in (16, 64) for m in (nn.Conv1d(c, 4 * c, 41, 4, 20, groups=c // 4), _act())]
    G = nn.Sequential(nn.Conv1d(80, 256, 7, padding=3), _act(), *up, nn.Conv1d(64, 1, 7, padding=3), nn.Tanh())
    D = nn.Sequential(
        nn.Conv1d(1, 16, 15, padding=7), _act(), *down, nn.Conv1d(256, 256, 5), _act(), nn.Conv1d(256, 1, 3)
    )
    return G, D, torch.randn(8, 1, 4096), torch.randn(8, 80, 64)


def pinn() -> Family:
    """G solves Poisson's equation. The two batches are points inside the square and on its edge."""

    def stack(activation: type[nn.Module], outputs: int) -> nn.Module:
        hidden = [m for width in (2, 48, 48) for m in (nn.Linear(width, 48), activation())]
        return nn.Sequential(*hidden, nn.Linear(48, outputs))

    inside, edge = torch.rand(1024, 2) * 2 - 1, torch.randn(256, 2)
    return stack(nn.Tanh, 1), stack(nn.ReLU, 2), inside, edge / edge.abs().amax(1, keepdim=True)


def wagered_residual(G: nn.Module, D: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    points = inside.detach().requires_grad_()
    slope = torch.autograd.grad(G(points).sum(), points, create_graph=True)[0]
    bends = [torch.autograd.grad(slope[:, axis].sum(), points, create_graph=True)[0][:, axis] for axis in range(2)]
    return (D(inside)[:, 0] * (bends[0] + bends[1] + 1)).mean() + (D(edge)[:, 1] * G(edge)[:, 0]).mean()


def minimax(G: nn.Module, D: nn.Module, real: Tensor, noise: Tensor) -> Tensor:
    return F.softplus(-D(real)).mean() + F.softplus(D(G(noise))).mean()


FAMILIES = {builder.__name__: builder for builder in (ring, pinn, dcgan, resnet, grouped, modulated, audio)}
