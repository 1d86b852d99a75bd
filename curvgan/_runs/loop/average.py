"""The moving average of the generator."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from curvgan._game.game import Game
from curvgan._runs.model.spectral import fitting_vectors
from curvgan._runs.model.weights import substituted, weights_of
from curvgan._runs.recipes.optimizers import roles
from curvgan._torch.undo.snapshot import Snapshot


class Average:
    """A moving average of the generator's parameters and running statistics.

    Spectral norm's vectors are recomputed to fit the averaged weights. Other buffers are not averaged.
    """

    def __init__(self, game: Game, decay: float | None) -> None:
        self._game = game
        self._decay = decay or 0.0
        generator = roles(game)[0]
        self._members = [] if decay is None else game.members.paths_of(generator)
        self._modules = {path: own for path in self._members if isinstance(own := game.members[path], nn.Module)}
        paths = game.members.paths()
        self._live = {paths[parameter]: parameter for parameter in game.parameters(generator) if self._members}
        for path, module in self._modules.items():
            self._live |= {name: b for name, b in module.named_buffers(path) if name.endswith(("_mean", "_var"))}
        self.values = {path: tensor.detach().clone() for path, tensor in self._live.items()}
        # Spectral norm's vectors for the present averages, computed on first use.
        self._vectors: dict[Tensor, Tensor] | None = None

    def update(self, step: int) -> None:
        # Early in a run, the average covers the last tenth of the steps. The decay takes over once it covers fewer.
        weight = max(1 - self._decay, 10 / (9 + step))
        self._vectors = None
        for average, tensor in zip(self.values.values(), self._live.values(), strict=True):
            average.lerp_(tensor.detach(), weight)

    def in_place(self) -> Snapshot:
        """Return a context manager in which the generator has the averaged values."""
        if self._vectors is None:
            with Snapshot().substitute(self._live.values(), self.values.values()):
                self._vectors = _vectors_of(self._modules)
        # The vectors are copied, since a forward pass iterates them in place.
        values = [*self.values.values(), *map(Tensor.clone, self._vectors.values())]
        return Snapshot().substitute([*self._live.values(), *self._vectors], values)

    def state_dicts(self) -> dict[str, object]:
        with self.in_place():
            return {path: weights for path, weights in weights_of(self._game).items() if path in self._members}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor]) -> None:
        """Load the averages, after the players' own weights have been loaded.

        A tensor without a stored average starts from its weight.
        """
        for path, average in self.values.items():
            average.copy_(stored.get(path, self._live[path]))
        self._vectors = None


def with_fitting_vectors(game: Game, averaged: Mapping[str, object]) -> dict[str, object]:
    """Return stored averages with spectral norm's vectors recomputed.

    Before format 3, they held the vectors of the raw weights.
    """
    modules = {path: own for path in averaged if isinstance(own := game.members[path], nn.Module)}
    with substituted(game, averaged) as snapshot:
        vectors = _vectors_of(modules)
        snapshot.substitute(vectors, vectors.values())
        return {path: weights for path, weights in weights_of(game).items() if path in averaged}


def _vectors_of(modules: Mapping[str, nn.Module]) -> dict[Tensor, Tensor]:
    return {vector: value for module in modules.values() for vector, value in fitting_vectors(module).items()}
