"""The networks for mixtures in the plane."""

from itertools import pairwise

from torch import nn

from curvgan.models._networks import Discriminator, Generator, require_sizes


def mlp(*, width: int = 16, depth: int = 4, latent: int = 16) -> tuple[Generator, Discriminator]:
    """Build ReLU networks for points in the plane, as in Mescheder, Nowozin and Geiger (2017).

    They start with Xavier weights and zero biases.

    Args:
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        latent: The number of noise values.

    Returns:
        The generator and the discriminator.

    Examples:
        >>> G, D = curvgan.models.mlp()
        >>> D(G(torch.randn(5, 16))).shape
        torch.Size([5])
    """
    require_sizes("mlp", width=width, depth=depth, latent=latent)

    def layers(inputs: int, outputs: int) -> list[nn.Module]:
        result: list[nn.Module] = []
        for sizes in pairwise([inputs, *[width] * depth, outputs]):
            linear = nn.Linear(*sizes)
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)
            result += [linear, nn.ReLU()]
        return result[:-1]

    return Generator(layers(latent, 2), (latent,)), Discriminator(layers(2, 1))
