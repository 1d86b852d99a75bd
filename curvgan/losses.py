"""The usual GAN objectives on logits, and gradient penalties.

Each objective takes the discriminator's logits for real and for fake samples, and returns what a ``Game`` expects. A
zero-sum objective returns the discriminator's loss, and its game needs ``maximize="G"``. The others return a dict with
a loss for each player.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan._core.errors import CurvganError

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
    """The original GAN objective, ``-log sigmoid(real) - log(1 - sigmoid(fake))`` (Goodfellow et al. 2014).

    Args:
        real: The discriminator's logits for real samples.
        fake: Its logits for fake samples.

    Returns:
        The discriminator's loss in a zero-sum game.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.minimax(D(x), D(G(z))), maximize="G")
    """
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def non_saturating(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The objective in which D minimises ``minimax``, and G minimises ``-log sigmoid(fake)``.

    Args:
        real: The discriminator's logits for real samples.
        fake: Its logits for fake samples.

    Returns:
        The losses of ``"G"`` and ``"D"``.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.non_saturating(D(x), D(G(z))))
    """
    return {"G": F.softplus(-fake).mean(), "D": minimax(real, fake)}


def wasserstein(real: Tensor, fake: Tensor) -> Tensor:
    """The Wasserstein objective, ``fake - real`` (Arjovsky et al. 2017).

    Args:
        real: The critic's scores for real samples.
        fake: Its scores for fake samples.

    Returns:
        The critic's loss in a zero-sum game.

    Examples:
        >>> critic_loss = curvgan.losses.wasserstein(D(real), D(G(z)))
    """
    return fake.mean() - real.mean()


def hinge(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The objective in which D minimises ``relu(1 - real) + relu(1 + fake)``, and G ``-fake`` (Lim and Ye 2017).

    Args:
        real: The discriminator's logits for real samples.
        fake: Its logits for fake samples.

    Returns:
        The losses of ``"G"`` and ``"D"``.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.hinge(D(x), D(G(z))))
    """
    return {"G": -fake.mean(), "D": F.relu(1 - real).mean() + F.relu(1 + fake).mean()}


def least_squares(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The objective of half squared errors, in which D aims at 1 for real and 0 for fake, and G at 1 (Mao et al. 2017).

    Args:
        real: The discriminator's outputs for real samples.
        fake: Its outputs for fake samples.

    Returns:
        The losses of ``"G"`` and ``"D"``.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.least_squares(D(x), D(G(z))))
    """
    return {"G": (fake - 1).square().mean() / 2, "D": ((real - 1).square().mean() + fake.square().mean()) / 2}


def relativistic(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The objective in which D minimises ``softplus(fake - real)``, and G ``softplus(real - fake)`` (Huang et al.
    2024).

    Args:
        real: The discriminator's logits for real samples.
        fake: Its logits for as many fake samples, which are paired with the real ones in order.

    Returns:
        The losses of ``"G"`` and ``"D"``.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.relativistic(D(x), D(G(z))))
    """
    if real.shape != fake.shape:
        raise CurvganError(f"real has shape {tuple(real.shape)} and fake {tuple(fake.shape)}. Give both one shape.")
    return {"G": F.softplus(real - fake).mean(), "D": F.softplus(fake - real).mean()}


class Wager:
    """The zero-sum loss of a competitive physics-informed network: the mean of ``bet(*batch) * residual(*batch)``.

    If the two modules are the game's players, ``CGD`` and ``ACGD`` compute their exact step with one dense solve, which
    has an unknown for each row of the batch.

    Args:
        residual: A module that returns one residual for each row of the batch, computed from that row alone.
        bet: A module that returns one bet for each row, in the same way.

    Examples:
        >>> G, D = curvgan.models.poisson(width=8)
        >>> game = curvgan.Game({"G": G, "D": D}, curvgan.losses.Wager(G, D), maximize="D")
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


def r1_penalty(D: Callable[..., Tensor], real: Tensor, *labels: object, **keywords: object) -> Tensor:
    """The R1 penalty: half the mean squared norm of D's gradient at real samples (Mescheder et al. 2018).

    Args:
        D: The discriminator.
        real: The real samples. Passing fake samples instead gives the R2 penalty.
        *labels: Further arguments of ``D``.
        **keywords: Keyword arguments of ``D``.

    Returns:
        The penalty, without a weight.

    Examples:
        >>> critic_loss = loss(real, z) + 10 * curvgan.losses.r1_penalty(D, real)
    """
    return _input_gradients(lambda x: D(x, *labels, **keywords), real).square().sum(1).mean() / 2


def wgan_gp_penalty(
    D: Callable[..., Tensor], real: Tensor, fake: Tensor, *labels: object, **keywords: object
) -> Tensor:
    """The mean of ``(|gradient of D| - 1)^2`` at random points between real and fake samples (Gulrajani et al. 2017).

    Args:
        D: The critic.
        real: The real samples.
        fake: As many fake samples. They are not detached, since the game's Jacobian needs their dependence on G.
        *labels: Further arguments of ``D``.
        **keywords: Keyword arguments of ``D``.

    Returns:
        The penalty, without a weight. The usual weight is 10.

    Examples:
        >>> penalty = 10 * curvgan.losses.wgan_gp_penalty(D, real, G(z))
    """
    if real.shape != fake.shape:
        raise CurvganError(f"real has shape {tuple(real.shape)} and fake {tuple(fake.shape)}. Give both one shape.")
    share = torch.rand(len(real), *[1] * (real.dim() - 1), dtype=real.dtype, device=real.device)
    return (
        (_input_gradients(lambda x: D(x, *labels, **keywords), real + share * (fake - real)).norm(dim=1) - 1)
        .square()
        .mean()
    )


@torch.enable_grad()
def _input_gradients(D: Callable[[Tensor], Tensor], samples: Tensor) -> Tensor:
    samples = samples if samples.requires_grad else samples.detach().requires_grad_()
    (gradients,) = torch.autograd.grad(D(samples).sum(), samples, create_graph=True)
    return gradients.reshape(len(samples), -1)
