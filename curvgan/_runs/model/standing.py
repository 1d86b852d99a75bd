"""Where a setup stands in its training: its players' weights and its state."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._runs.model.setup import Setup
from curvgan._runs.model.weights import load_weights, weights_of
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan._torch.undo.snapshot import Snapshot


class Standing(NamedTuple):
    players: Mapping[str, object]
    state: Mapping[str, object]

    @classmethod
    def of(cls, setup: Setup) -> "Standing":
        """Return a copy of the setup's weights and state, which later steps do not change."""
        return cls(tree_map_only(Tensor, Tensor.clone, weights_of(setup.game)), setup.kept_state().stored())

    def put_into(self, setup: Setup) -> None:
        """Load the weights and the state into a setup, converted to the dtype that its game has now."""
        trained = tensors_in(self.players)[0].dtype
        built = tensors_in(weights_of(setup.game))[0].dtype
        state = self.state
        if trained != built:
            state = tree_map_only(Tensor, lambda tensor: tensor.to(built) if tensor.dtype == trained else tensor, state)
        load_weights(setup.game, self.players)
        setup.kept_state().resume(state)

    def has_the_parameters_of(self, setup: Setup) -> bool:
        """Whether the setup still has these parameters.

        Buffers are not compared, since any forward pass may change them.
        """
        parameters = {own.data_ptr() for own in setup.game.parameters()}
        pairs = zip(tensors_in(weights_of(setup.game)), tensors_in(self.players), strict=True)
        return all(torch.equal(now, own.to(now)) for now, own in pairs if now.data_ptr() in parameters)


def left_as_found(setup: Setup) -> Snapshot:
    """Return a block after which the players are restored, since the user holds them too."""
    snapshot = Snapshot()
    snapshot.keep_attribute([setup.game], "backend")
    snapshot.keep_attribute(setup.game.parameters(), "grad")
    snapshot.on_restore(partial(Standing.of(setup).put_into, setup))
    return snapshot
