"""Flat vectors and their pieces, one per trainable parameter."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from curvgan._torch.private.tensors import flattened

# One tensor per parameter index. A missing index is a zero that is known without computing it.
Pieces = dict[int, Tensor]


class Layout:
    """Numbers the players' parameters, and converts between pieces and flat, row-major vectors."""

    def __init__(self, players: Mapping[str, Sequence[Tensor]]) -> None:
        self.players = tuple(players)
        self.parameters: list[Tensor] = []
        self._indices: dict[str, tuple[int, ...]] = {}
        for player, parameters in players.items():
            self._indices[player] = tuple(range(len(self.parameters), len(self.parameters) + len(parameters)))
            self.parameters += parameters
        self.shapes = [parameter.shape for parameter in self.parameters]
        self._sizes = {player: sum(p.numel() for p in parameters) for player, parameters in players.items()}
        self.dtype = self.parameters[0].dtype
        self.device = self.parameters[0].device
        # Two layouts have the same form if they convert vectors in the same way.
        self.form = hashlib.sha256(repr((self._indices, self.shapes, self.dtype, self.device)).encode()).hexdigest()

    def without_parameters(self) -> "Layout":
        """Return a layout that converts vectors in the same way but holds no reference to the parameters."""
        twin = copy.copy(self)
        twin.parameters = []
        return twin

    def regrouped(self, **groups: Sequence[int]) -> "Layout":
        """Return a layout whose players are these groups of parameters, which keep their indices."""
        twin = copy.copy(self)
        sizes = {name: sum(self.shapes[index].numel() for index in group) for name, group in groups.items()}
        vars(twin).update(players=tuple(groups), _indices={n: tuple(own) for n, own in groups.items()}, _sizes=sizes)
        return twin

    def indices(self, players: Iterable[str]) -> tuple[int, ...]:
        return sum(map(self._indices.__getitem__, players), ())

    def owners(self, indices: Collection[int]) -> set[str]:
        return {player for player, own in self._indices.items() if any(index in own for index in indices)}

    def size(self, players: Iterable[str]) -> int:
        return sum(map(self._sizes.__getitem__, players))

    def empty(self, players: Iterable[str]) -> Tensor:
        return torch.empty(self.size(players), dtype=self.dtype, device=self.device)

    def parts(self, vector: Tensor, players: Sequence[str] = ()) -> dict[str, Tensor]:
        """Return each player's part of a vector that holds these players, or all players by default."""
        players = players or self.players
        return dict(zip(players, vector.split_with_sizes([self._sizes[player] for player in players]), strict=True))

    def split(self, vector: Tensor, players: Iterable[str]) -> Pieces:
        """Views of ``vector`` in the shapes of these players' parameters."""
        indices = self.indices(players)
        shapes = [self.shapes[index] for index in indices]
        parts = zip(indices, vector.split_with_sizes([shape.numel() for shape in shapes]), shapes, strict=True)
        # Unpacked sizes are parsed several times as fast as a torch.Size.
        return {i: part.view(*shape) if len(shape) > 1 else part if shape else part[0] for i, part, shape in parts}

    def join(self, pieces: Pieces, players: Iterable[str]) -> Tensor:
        """A new flat vector of these players' pieces."""
        whole = self.complete(pieces, players)
        return flattened(whole) if len(whole) > 1 else whole[0].flatten().clone()

    def complete(self, pieces: Pieces, players: Iterable[str]) -> list[Tensor]:
        """One dense tensor for each of these players' parameters."""
        return [
            (pieces[index] if pieces[index].layout == torch.strided else pieces[index].to_dense())
            if index in pieces
            else torch.zeros(self.shapes[index], dtype=self.dtype, device=self.device)
            for index in self.indices(players)
        ]


def laid_out_as(parameter: Tensor, values: Tensor) -> Tensor:
    """Return the values with the same strides as the parameter."""
    return values if values.stride() == parameter.stride() else torch.empty_like(parameter).copy_(values)
