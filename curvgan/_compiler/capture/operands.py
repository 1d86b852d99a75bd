"""A call's arguments, as the tree of known calls sees them."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvgan._compiler.capture.numbers import NUMBER_TYPES

CONSTANT_TYPES = frozenset(
    {
        *NUMBER_TYPES,
        *(type(None), type(...), bool, np.bool_, complex, str, range, torch.Size),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator, type(torch.FloatTensor)),
        type(Tensor),
    }
)


class Operands:
    """One call's arguments, described in terms of the pending graph.

    Attributes:
        tokens: The arguments' part of the key in the tree: a number for each tensor, and a pair for anything else.
        real: The tensors that have values.
        fresh: Those real tensors that are not yet inputs of the graph, by the number that each would get.
        forms: The rest of the key, which is everything that a graph would assume about the fresh tensors.
        exposed: The fresh tensors whose memory may be a NumPy array's, and which nothing trains.
        waits: Whether one argument is a placeholder, or an input that the graph has written into.
        overlaps_a_write: Whether another argument shares memory with such a written input.
        is_unusual: Whether there is an argument that a graph cannot hold.
        kinds: The classes of the tensors, apart from ``Tensor`` and ``Parameter``.
    """

    forms: tuple[Hashable, ...] = ()
    exposed: tuple[Tensor, ...] = ()
    kinds: tuple[type[Tensor], ...] = ()
    waits = False
    overlaps_a_write = False
    is_unusual = False

    def __init__(self) -> None:
        self.tokens: list[object] = []
        self.real: list[Tensor] = []
        self.fresh: dict[int, Tensor] = {}

    @property
    def trains(self) -> bool:
        """Whether there is a parameter, or another real tensor that requires a gradient."""
        return any(isinstance(tensor, nn.Parameter) or tensor.requires_grad for tensor in self.real)


def token_of(constant: Any) -> tuple[type, object]:
    """Return a constant's part of a key. A number is keyed as text where equality would mislead, since 0.0 equals -0.0
    and NaN differs from itself.
    """
    kind = type(constant)
    misleads = kind in NUMBER_TYPES and not (constant and constant == constant)
    return kind, str(constant) if misleads else constant
