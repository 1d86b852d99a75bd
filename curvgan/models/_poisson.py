"""A competitive physics-informed network (Zeng, Kothari, Bryngelson and Schäfer 2023).

The problem is ``laplace u = -2 sin x cos y`` on ``[-2, 2]^2``, with ``u = sin x cos y`` on the edge.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan.models._networks import require_sizes

REACH = 2


def exact(points: Tensor) -> Tensor:
    return points[:, 0].sin() * points[:, 1].cos()


class Residual(nn.Module):
    """A tanh network for ``u``.

    It returns the residual of the equation at inner points, and of the boundary condition on the edge.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([2, width, width, width, 1]))

    def forward(self, points: Tensor, on_edge: Tensor) -> Tensor:
        u, laplacian = self._with_laplacian(points)
        return torch.where(on_edge, u - exact(points), laplacian + 2 * exact(points))

    @staticmethod
    def collocation(count: int) -> tuple[Tensor, Tensor]:
        """Return a batch in float64.

        A quarter of the points lie evenly on the edge, and the others follow a scrambled Sobol sequence.
        """
        rim = count // 4
        inside = torch.quasirandom.SobolEngine(2, scramble=True).draw(count - rim, dtype=torch.float64) * 2 - 1
        side = (turns := torch.arange(rim).double() * 4 / rim).floor()
        along = turns.frac() * 2 - 1
        edge = torch.complex(torch.ones_like(along), along) * 1j**side
        return REACH * torch.cat([inside, torch.view_as_real(edge)]), torch.arange(count) >= count - rim

    def error(self) -> float:
        """The relative L2 distance from the solution, on a grid of 64 by 64."""
        line = torch.linspace(-REACH, REACH, 64).to(next(self.parameters()))
        with torch.no_grad():
            u = self._with_laplacian(grid := torch.cartesian_prod(line, line))[0]
            truth = exact(grid)
        return float((u - truth).norm() / truth.norm())

    def _with_laplacian(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``u`` and its Laplacian.

        Carrying the derivatives forward with the values is cheaper than three passes of autograd.
        """
        first, *later = (layer for layer in self.layers if isinstance(layer, nn.Linear))
        z = first(points)
        z_x, z_y = first.weight.T
        bend = points.new_zeros(())
        for layer in later:
            h = z.tanh()
            slope = 1 - h * h
            bend = slope * (bend - 2 * h * (z_x * z_x + z_y * z_y))
            z, z_x, z_y, bend = F.linear(torch.stack([h, slope * z_x, slope * z_y, bend]), layer.weight).unbind()
            z = z + layer.bias
        return z[:, 0], bend[:, 0]


class Bettor(nn.Module):
    """A ReLU network with one bet for the equation and one for the edge condition."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [m for sizes in pairwise([2, *[width] * 4]) for m in (nn.Linear(*sizes), nn.ReLU())]
        self.main = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, points: Tensor, on_edge: Tensor) -> Tensor:
        inside, edge = self.main(points).unbind(1)
        return torch.where(on_edge, edge, inside)


def poisson(*, width: int = 50) -> tuple[Residual, Bettor]:
    """Build the players of a competitive physics-informed network for a Poisson equation, to use with ``losses.Wager``.

    Args:
        width: The number of units in each hidden layer.

    Returns:
        The network that gives the residuals, and the one that bets on them. Both take points, and whether each point
        lies on the edge.

    Examples:
        >>> G, D = curvgan.models.poisson(width=8)
        >>> residuals = G.double()(*G.collocation(40))
    """
    require_sizes("poisson", width=width)
    return Residual(width), Bettor(width)
