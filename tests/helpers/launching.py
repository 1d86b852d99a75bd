"""What the tests on the device in the host's memory share."""

import torch
from torch import nn

import curvgan
from curvgan import losses


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device="cuda")


def deep(layers, momentum=0.1):
    def block():
        return nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=momentum), nn.SiLU(), nn.Dropout(0.2)

    return nn.Sequential(*(module for _ in range(layers) for module in block())).to("cuda", torch.float64)


def deep_game(layers, backend="fast"):
    torch.manual_seed(0)
    G, D = deep(layers), nn.Sequential(deep(layers), nn.Linear(8, 1).to("cuda", torch.float64))
    return curvgan.Game({"G": G, "D": D}, lambda x, z: losses.minimax(D(x), D(G(z))), maximize="G", backend=backend)


def counts_when_warm(gpu, work, warm_up=5):
    for _ in range(warm_up):
        work()
    with gpu.counting() as counts:
        work()
    return counts
