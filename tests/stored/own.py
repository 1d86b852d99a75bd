"""The model of the stored runs that name own.py. It must stay as it is, since trial.json holds its digest."""

import torch
from torch import nn

import curvgan


def build(batch_size, width=3, data=None, seed=7, r1=0.5):
    assert data is None
    G = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(width, 4)), nn.Tanh(), nn.Linear(4, 2))
    D = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(real, noise):
        return r1 * curvgan.losses.minimax(D(real + seed), D(G(noise)))

    def batch():
        return torch.randn(batch_size, 2), torch.randn(batch_size, width)

    return curvgan.Setup(curvgan.Game({"G": G, "D": D}, loss, maximize="G"), batch, lambda: G(torch.randn(16, width)))
