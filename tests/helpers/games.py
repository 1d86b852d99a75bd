"""Miniature games, small enough for dense matrices."""

import torch
import torch.nn.functional as F
from torch import nn

import curvgan


def mini_pair(dtype=torch.float64, device="cpu"):
    G = nn.Sequential(
        nn.ConvTranspose2d(2, 2, 2, bias=False),
        nn.BatchNorm2d(2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(2, 1, 4, 2, 1),
        nn.Tanh(),
    )
    D = nn.Sequential(
        nn.Conv2d(1, 2, 3, 2, 1, bias=False), nn.BatchNorm2d(2), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(2, 1, 2)
    )
    batch = torch.randn(5, 1, 4, 4), torch.randn(5, 2, 1, 1)
    return G.to(device, dtype), D.to(device, dtype), tuple(tensor.to(device, dtype) for tensor in batch)


def zero_sum(backend="auto", **options):
    G, D, batch = mini_pair(**options)

    def loss(real, z):
        return F.softplus(-D(real)).mean() + F.softplus(D(G(z))).mean()

    return curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend), batch


def general_sum(backend="auto", **options):
    G, D, batch = mini_pair(**options)

    def loss(real, z):
        fake = D(G(z))
        return {"G": F.softplus(-fake).mean(), "D": F.softplus(-D(real)).mean() + F.softplus(fake).mean()}

    return curvgan.Game({"G": G, "D": D}, loss, backend=backend), batch


def three_players(backend="auto", dtype=torch.float64, device="cpu"):
    """A list of modules, a module with a frozen and an unused parameter, and bare parameters."""
    first, second, critic = (nn.Linear(*shape).to(device, dtype) for shape in ((2, 3), (3, 2), (2, 1)))
    critic.bias.requires_grad_(False)
    critic.unused = nn.Parameter(torch.ones(2, dtype=dtype, device=device))
    scale, offset = (nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in ((), (2,)))

    def loss(x):
        y = second(first(x).tanh()) * scale + offset
        score = critic(y).sin().mean()
        return {"A": score + y.square().mean(), "B": critic(x).square().mean() - score, "C": (score * scale).exp()}

    game = curvgan.Game({"A": [first, second], "B": critic, "C": [scale, offset]}, loss, backend=backend)
    return game, (torch.randn(6, 2).to(device, dtype),)


MINIATURES = [zero_sum, general_sum, three_players]


def scalar_game(function, x=1.0, y=1.0, **options):
    """x minimises ``function(x, y)`` and y maximises it."""
    x, y = (nn.Parameter(torch.tensor(value, dtype=torch.float64)) for value in (x, y))
    return curvgan.Game({"x": x, "y": y}, lambda: function(x, y), maximize="y", **options)


def modules(game):
    return game.members.modules
