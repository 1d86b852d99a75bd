"""The losses of the built-in models, as the settings describe them."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import losses, optim
from curvgan._game.game import Game
from curvgan._runs.recipes.optimizers import kind_of
from curvgan._runs.settings.fields import Settings

_WGAN_GP_WEIGHT = 10
_ZERO_SUM = "minimax", "wasserstein", "wgan-gp"


def adversarial_game(G: nn.Module, D: nn.Module, settings: Settings) -> Game:
    """With R2 no game is zero-sum, since G would otherwise be paid to raise the penalty."""
    objective = _Objective(G, D, settings)
    players = {"G": G, "D": D}
    if settings.loss in _ZERO_SUM and not settings.r2:
        return Game(players, objective.of_critic, maximize="G")
    takes_turns = kind_of(settings) is optim.Alternating
    return Game(players, {"G": objective.of_generator, "D": objective.of_critic} if takes_turns else objective.of_both)


class _Objective:
    """A built-in model's losses.

    Their ``penalty`` argument multiplies R1 and R2, which are not computed if it is zero.
    """

    def __init__(self, G: nn.Module, D: nn.Module, settings: Settings) -> None:
        self._G = G
        self._D = D
        self._name = str(settings.loss)
        self._weights = (settings.r1, settings.r2)
        self._terms = getattr(losses, "wasserstein" if self._name == "wgan-gp" else self._name.replace("-", "_"))

    def of_both(self, real: Tensor, noise: Tensor, *labels: Tensor, penalty: float = 1.0) -> dict[str, Tensor]:
        weights = [penalty * weight for weight in self._weights]
        sides = [real, self._G(noise, *labels)]
        sides = [
            x.detach().requires_grad_() if w and not x.requires_grad else x for x, w in zip(sides, weights, strict=True)
        ]
        scores = [self._scored(side, labels) for side in sides]
        result = self._by_player(*scores)
        for side, score, weight in zip(sides, scores, weights, strict=True):
            if weight:
                (gradients,) = torch.autograd.grad(score.sum(), side, create_graph=True)
                result["D"] = result["D"] + weight * (gradients.flatten(1).square().sum(1).mean() / 2)
        if self._name == "wgan-gp":
            result["D"] = result["D"] + _WGAN_GP_WEIGHT * losses.wgan_gp_penalty(self._D, real, sides[1], *labels)
        return result

    def of_critic(self, real: Tensor, noise: Tensor, *labels: Tensor, penalty: float = 1.0) -> Tensor:
        return self.of_both(real, noise, *labels, penalty=penalty)["D"]

    def of_generator(self, real: Tensor, noise: Tensor, *labels: Tensor, penalty: float = 1.0) -> Tensor:
        fake = self._scored(self._G(noise, *labels), labels)
        needs_real = self._name in ("relativistic", *_ZERO_SUM)
        return self._by_player(self._scored(real, labels) if needs_real else fake.detach(), fake)["G"]

    def _scored(self, images: Tensor, labels: Sequence[Tensor]) -> Tensor:
        logits = self._D(images, *labels)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))  # With --amp, the logits arrive in bfloat16.

    def _by_player(self, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        value = self._terms(real, fake)
        return value if isinstance(value, dict) else {"G": -value, "D": value}


def translation_game(G: nn.ModuleDict, D: nn.ModuleDict) -> Game:
    return Game({"G": G, "D": D}, partial(translation_losses, G, D))


def translation_losses(G: nn.ModuleDict, D: nn.ModuleDict, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """CycleGAN's least-squares, cycle and identity terms, with the paper's weights."""
    terms = []
    for source, target, there, back in ((a, b, "ab", "ba"), (b, a, "ba", "ab")):
        fake = G[there](source)
        critic = D[there[1]]
        term = losses.least_squares(critic(target), critic(fake))
        cycle = F.l1_loss(G[back](fake), source)
        identity = F.l1_loss(G[there](target), target)
        terms.append({"G": 2 * term["G"] + 10 * cycle + 5 * identity, "D": term["D"]})
    return {player: terms[0][player] + terms[1][player] for player in "GD"}
