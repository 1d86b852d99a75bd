"""Notes on autograd nodes, by which a rule tells whoever later reads the graph what it met."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._core.errors import UnsupportedError
from curvgan._rules.graph import notes_on


class Kind(Enum):
    ZERO_ROOT = auto()  # A cure supplied a derivative that plain PyTorch lacks.
    SATURATED = auto()  # A cure also supplied a value that plain PyTorch loses to rounding.
    SINGULAR = auto()  # This node is the likely cause if a derivative turns out not to be finite.
    BROKEN = auto()  # This gradient cannot be differentiated.


class Mark(NamedTuple):
    kind: Kind
    text: str
    when: Tensor | bool  # A tensor here is read only when the mark is needed.


def mark(node: Node | None, kind: Kind, text: str, *, when: Tensor | bool = True) -> None:
    if node is not None:
        notes_on(node)[__name__] = Mark(kind, text, when)


def marks_on(nodes: Iterable[Node]) -> list[tuple[Node, Mark]]:
    return [(node, notes_on(node)[__name__]) for node in nodes if __name__ in notes_on(node)]


def broken(gradient: Tensor, message: str, sources: Sequence[Tensor] = ()) -> Tensor:
    """The same gradient, which raises when it is differentiated in anything that it or ``sources`` depend on."""
    result = _Broken.apply(message, gradient, *sources)
    mark(result.grad_fn, Kind.BROKEN, message)
    return result


class _Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, gradient: Tensor, *_: Tensor) -> Tensor:
        ctx.message = message
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise UnsupportedError(ctx.message)
