"""Perceptrons, on points and on the rows of a table."""

import torch
from torch import Tensor, nn

import curvgan
from benchmarks.families.parts import Family


def ring(batch: int = 512) -> Family:
    return Family(*curvgan.models.mlp(), curvgan.data.mixture("ring", batch), torch.randn(batch, 16))


def pinn() -> Family:
    """G solves Poisson's equation. The two batches are points inside the square and on its edge."""

    def stack(activation: type[nn.Module], outputs: int) -> nn.Module:
        hidden = [m for width in (2, 48, 48) for m in (nn.Linear(width, 48), activation())]
        return nn.Sequential(*hidden, nn.Linear(48, outputs))

    inside = torch.rand(1024, 2) * 2 - 1
    edge = torch.randn(256, 2)
    return Family(stack(nn.Tanh, 1), stack(nn.ReLU, 2), inside, edge / edge.abs().amax(1, keepdim=True))


def wagered_residual(G: nn.Module, D: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    points = inside.detach().requires_grad_()
    slope = torch.autograd.grad(G(points).sum(), points, create_graph=True)[0]
    bends = [torch.autograd.grad(slope[:, axis].sum(), points, create_graph=True)[0][:, axis] for axis in range(2)]
    return (D(inside)[:, 0] * (bends[0] + bends[1] + 1)).mean() + (D(edge)[:, 1] * G(edge)[:, 0]).mean()


def tabular() -> Family:
    """Rows of 20 positive numbers, with smooth activations."""
    hidden = [m for width in (32, 128) for m in (nn.Linear(width, 128), nn.BatchNorm1d(128), nn.GELU())]
    G = nn.Sequential(*hidden, nn.Linear(128, 20), nn.Softplus())
    D = nn.Sequential(
        nn.Linear(20, 128), nn.GELU(), nn.Linear(128, 128), nn.LayerNorm(128), nn.Softplus(), nn.Linear(128, 1)
    )
    return Family(G, D, torch.rand(256, 20), torch.randn(256, 32))
