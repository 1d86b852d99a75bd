"""Training as the integration of ``dz/dt = -xi``."""

from typing import Literal

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan.optim._base import CLIPPING, DirectionOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._settings import NOT_NEGATIVE, PLAYER, one_of
from curvgan.optim._stored import require_game

# Each scheme has the weight of the first field, and for each later stage, the share of the step at which it is
# evaluated and its weight.
_SCHEMES: dict[str, tuple[float, list[tuple[float, float]]]] = {
    "heun": (1 / 2, [(1, 1 / 2)]),
    "rk4": (1 / 6, [(1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)]),
}


class ODEGAN(DirectionOptimizer):
    """ODE-GAN (Qin et al. 2020), which integrates ``dz/dt = -xi`` with the learning rate as its time step.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player. It
            should be plain SGD.
        scheme: ``"heun"`` for Heun's method, or ``"rk4"`` for the classical Runge-Kutta method.
        lam: The other players also descend ``lam |g|^2``, where ``g`` is the generator's gradient.
        generator: That player's name. The default is G, or else the first player.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> info = curvgan.optim.ODEGAN(game, torch.optim.SGD(game.parameters(), lr=0.02)).step(real, z)
    """

    checks = {**CLIPPING, "scheme": one_of(*_SCHEMES), "lam": NOT_NEGATIVE, "generator": PLAYER}
    scheme: str
    lam: float
    generator: str

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        scheme: Literal["heun", "rk4"] = "rk4",
        lam: float = 0.07,
        generator: str | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        generator = generator or ("G" if "G" in require_game(game).players else game.players[0])
        super().__init__(game, base, scheme=scheme, lam=lam, generator=generator, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        weight, stages = _SCHEMES[self.scheme]
        field = point.field()
        G = self.generator
        others = [player for player in self._needed or point.players if player != G and self.lam]
        total = weight * field + 2 * self.lam * point.join({D: point.block(G, D).T @ point.grad(G) for D in others})
        point.close()  # Closing this point frees its memory for the later stages.
        for share, weight in stages:
            with self.linearize_at(-share * self.learning_rates() * field, second_order=False) as stage:
                field = stage.field()
            total += weight * field
        return total
