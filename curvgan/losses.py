"""The usual GAN objectives on logits, and gradient penalties.

Each objective takes the discriminator's logits for real and for fake samples, and returns what a ``Game`` expects::

    Game({"G": G, "D": D}, lambda x, z: losses.hinge(D(x), D(G(z))))
    Game({"G": G, "D": D}, lambda x, z: losses.minimax(D(x), D(G(z))), maximize="G")

The zero-sum ones return the discriminator's loss, a scalar, and need ``maximize="G"``. The others return a dict.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan._errors import CurvganError

__all__ = [
    "Wager",
    "hinge",
    "least_squares",
    "minimax",
    "non_saturating",
    "r1_penalty",
    "relativistic",
    "wasserstein",
    "wgan_gp_penalty",
]


def minimax(real: Tensor, fake: Tensor) -> Tensor:
    """``-log sigmoid(real) - log(1 - sigmoid(fake))`` (Goodfellow et al. 2014). Zero-sum."""
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def non_saturating(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """As ``minimax`` for D, while G minimises ``-log sigmoid(fake)``."""
    return {"G": F.softplus(-fake).mean(), "D": minimax(real, fake)}


def wasserstein(real: Tensor, fake: Tensor) -> Tensor:
    """``fake - real`` (Arjovsky et al. 2017). Zero-sum."""
    return fake.mean() - real.mean()


def hinge(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """D minimises ``relu(1 - real) + relu(1 + fake)``, and G ``-fake`` (Lim and Ye 2017)."""
    return {"G": -fake.mean(), "D": F.relu(1 - real).mean() + F.relu(1 + fake).mean()}


def least_squares(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """Half the squared distance from 1 for real and 0 for fake, while G aims at 1 (Mao et al. 2017)."""
    return {"G": (fake - 1).square().mean() / 2, "D": ((real - 1).square().mean() + fake.square().mean()) / 2}


def relativistic(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """With ``t = real - fake`` by pairs, D minimises ``softplus(-t)`` and G ``softplus(t)`` (Huang et al. 2024)."""
    if real.shape != fake.shape:
        raise CurvganError(f"real has shape {tuple(real.shape)} and fake {tuple(fake.shape)}. Give both one shape.")
    return {"G": F.softplus(real - fake).mean(), "D": F.softplus(fake - real).mean()}


class Wager:
    """The mean of ``bet(*batch) * residual(*batch)``: the zero-sum loss of a competitive physics-informed network.

    Both modules give one number for each row of the batch, from that row alone. Where they are the two players,
    ``CGD`` and ``ACGD`` take their exact step by one dense solve, with as many unknowns as rows.
    """

    def __init__(self, residual: nn.Module, bet: nn.Module) -> None:
        self.residual = residual
        self.bet = bet

    def __call__(self, *batch: Tensor) -> Tensor:
        residuals = self.residual(*batch)
        bets = self.bet(*batch)
        if not residuals.numel() == bets.numel() == len(batch[0]):
            raise CurvganError(
                f"A Wager on {len(batch[0])} rows got residuals of shape {tuple(residuals.shape)} and bets of shape "
                f"{tuple(bets.shape)}. Return one number a row from each; a point with two equations is two rows."
            )
        return (bets.flatten() * residuals.flatten()).mean()


def r1_penalty(D: Callable[..., Tensor], real: Tensor, *labels: Any, **keywords: Any) -> Tensor:
    """Half the mean squared norm of D's gradient at the real samples (Mescheder et al. 2018). Weight it yourself.

    At fake samples it is the R2 penalty. Further arguments go to ``D`` after the samples.
    """
    return _slopes(lambda x: D(x, *labels, **keywords), real).square().sum(1).mean() / 2


def wgan_gp_penalty(D: Callable[..., Tensor], real: Tensor, fake: Tensor, *labels: Any, **keywords: Any) -> Tensor:
    """The mean of ``(|gradient of D| - 1)^2`` at random points between the samples (Gulrajani et al. 2017).

    The points stay attached to the generator, as the game's Jacobian needs. The usual weight is 10. Further
    arguments go to ``D`` after the samples.
    """
    if real.shape != fake.shape:
        raise CurvganError(f"real has shape {tuple(real.shape)} and fake {tuple(fake.shape)}. Give both one shape.")
    share = torch.rand(len(real), *[1] * (real.dim() - 1), dtype=real.dtype, device=real.device)
    return (_slopes(lambda x: D(x, *labels, **keywords), real + share * (fake - real)).norm(dim=1) - 1).square().mean()


@torch.enable_grad()
def _slopes(D: Callable[[Tensor], Tensor], samples: Tensor) -> Tensor:
    samples = samples if samples.requires_grad else samples.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(D(samples).sum(), samples, create_graph=True)
    return slopes.reshape(len(samples), -1)
